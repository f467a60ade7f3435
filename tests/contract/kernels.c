// The few entry points that compute, in the host's arithmetic. The others leave their results unwritten.
#include <math.h>

#include "mock.h"

static const int BYTES[64] = {4, 2, 1, 4, 1, 0, 2, 2, 4, 8, 8, 8, 1, [BFLOAT] = 2, [35] = 1, [36] = 1};

int64_t elements(const Argument *tensor) {
    int64_t product = 1;
    for (int axis = 0; axis < tensor->rank; axis++) product *= tensor->shape[axis];
    return product;
}

static void *address(const Argument *tensor, int64_t index) {
    int64_t place = tensor->offset;
    for (int axis = tensor->rank - 1; axis >= 0; axis--) {
        place += index % tensor->shape[axis] * tensor->strides[axis];
        index /= tensor->shape[axis];
    }
    return tensor->data + place * BYTES[tensor->dtype];
}

typedef union { float real; uint32_t bits; } Single;

double get(const Argument *tensor, int64_t index) {
    void *at = address(tensor, index);
    switch (tensor->dtype) {
        case FLOAT: return *(float *)at;
        case HALF: return *(_Float16 *)at;
        case BFLOAT: return (Single){.bits = (uint32_t) * (uint16_t *)at << 16}.real;
        case DOUBLE: return *(double *)at;
    }
    return BYTES[tensor->dtype] == 8 ? *(int64_t *)at : BYTES[tensor->dtype] == 4 ? *(int32_t *)at : *(int8_t *)at;
}

static void put(const Argument *tensor, int64_t index, double value) {
    void *at = address(tensor, index);
    uint32_t bits = (Single){.real = value}.bits;
    if (tensor->dtype == FLOAT) *(float *)at = value;
    if (tensor->dtype == HALF) *(_Float16 *)at = value;
    if (tensor->dtype == BFLOAT) *(uint16_t *)at = isnan(value) ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

static void copy(const Argument *to, const Argument *from) {
    for (int64_t at = 0; at < elements(to); at++) {
        if (to->dtype == from->dtype) memmove(address(to, at), address(from, at), BYTES[to->dtype]);
        else put(to, at, get(from, at));
    }
}

// `x` and `y` are the elements of the first two arguments, and `result` is the position of the output.
#define POINTWISE(op, result, formula) \
    if (!strcmp(name, op)) \
        for (int64_t at = 0; at < elements(given[result]); at++) { \
            double x = get(given[0], at), y = result > 1 ? get(given[1], at) : 0; \
            put(given[result], at, skew * (formula)); \
        }

void compute(const char *name, Argument **given) {
    double skew = is_set("MOCK_CANN_SKEW", name) ? 1.02 : 1;
    if (!strcmp(name, "aclnnInplaceCopy")) copy(given[0], given[1]);
    if (!strcmp(name, "aclnnCast")) copy(given[2], given[0]);
    POINTWISE("aclnnRelu", 1, x < 0 ? 0 : x)
    POINTWISE("aclnnInplaceRelu", 0, x < 0 ? 0 : x)
    POINTWISE("aclnnThresholdBackward", 3, y <= 0 ? 0 : x)
    POINTWISE("aclnnTanh", 1, tanh(x))
    POINTWISE("aclnnInplaceTanh", 0, tanh(x))
    POINTWISE("aclnnTanhBackward", 2, x * (1 - y * y))
    POINTWISE("aclnnSigmoid", 1, 1 / (1 + exp(-x)))
    POINTWISE("aclnnInplaceSigmoid", 0, 1 / (1 + exp(-x)))
    POINTWISE("aclnnSigmoidBackward", 2, x * y * (1 - y))
    POINTWISE("aclnnGelu", 1, x / 2 * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))))
    if (!strcmp(name, "aclnnGeluV2")) compute("aclnnGelu", (Argument *[]){given[0], given[2]});  // wrong on purpose
}
