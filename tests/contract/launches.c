// An aclnn op is planned by XGetWorkspaceSize, and launched by X from torch_npu's queue. Each launch is a line of JSON.
#include <ctype.h>
#include <fcntl.h>
#include <math.h>
#include <unistd.h>

#include "mock.h"

enum { KEPT = 1 << 16, QUEUED = 1 << 13, SHOWN = 64, INJECTED_ERROR = 507015 };  // torch_npu queues at most 4,096

static Argument arguments[KEPT];
static Argument *new_argument(Argument made) {
    static unsigned count;
    Argument *place = arguments + __sync_fetch_and_add(&count, 1) % KEPT;
    *place = made;
    return place;
}

Argument *aclCreateTensor(const int64_t *shape, uint64_t rank, int dtype, const int64_t *strides, int64_t offset,
                          int format, const int64_t *stored_shape, uint64_t stored_rank, char *data) {
    Argument *made = new_argument((Argument){TENSOR, dtype, rank, .offset = offset, .data = data});
    memcpy(made->shape, shape, rank * 8);
    if (strides) memcpy(made->strides, strides, rank * 8);
    return made;
}
Argument *aclCreateIntArray(const int64_t *values, uint64_t count) {
    Argument *made = new_argument((Argument){INTEGERS, .rank = count < RANK ? count : RANK});
    memcpy(made->shape, values, made->rank * 8);
    return made;
}
Argument *aclCreateScalar(const char *value, int dtype) {
    Argument *made = new_argument((Argument){SCALAR, dtype});
    made->data = memcpy(made->value, value, 8);
    return made;
}
Argument *aclCreateTensorList(Argument **tensors, uint64_t count) { return count ? tensors[0] : NULL; }
static Argument *opaque(void) { return new_argument((Argument){OPAQUE}); }
extern __typeof(opaque) __attribute__((alias("opaque"))) aclCreateFloatArray, aclCreateBoolArray, aclCreateScalarList,
    aclCreateTensorDesc, aclopCreateAttr;
Argument *aclCreateDataBuffer(char *data, size_t bytes) { return new_argument((Argument){OPAQUE, .shape = {bytes}, .data = data}); }

static int destroy(Argument *argument) { return argument ? argument->kind = 0 : 0; }
extern __typeof(destroy) __attribute__((alias("destroy"))) aclDestroyTensor, aclDestroyScalar, aclDestroyIntArray;

int is_set(const char *variable, const char *name) { return getenv(variable) && !strcmp(getenv(variable), name); }

static int injected(const char *name) {
    if (is_set("MOCK_CANN_CRASH", name)) {
        fprintf(stderr, "The mock of CANN aborts in %s.\n", name);
        abort();
    }
    return is_set("MOCK_CANN_FAIL", name) ? INJECTED_ERROR : 0;
}

typedef struct {
    intptr_t words[WORDS];
    char texts[WORDS][16];  // where a word points to one, such as a layout's name
    double reals[REALS];
} Plan;
static Plan plans[CARDS][QUEUED];
static unsigned planned[CARDS], launched[CARDS];

static void read_text(char *text, intptr_t address) {
    static int memory;
    memory = memory ?: open("/proc/self/mem", O_RDONLY);  // a bad address is an error there, and no crash
    int length = 0, got = pread(memory, text, 15, address);
    while (length < got && isalpha(text[length])) length++;
    text[length > 2 && length < got && !text[length] ? length : 0] = 0;
}

int plan(const char *name, const intptr_t *words, const double *reals) {
    if (injected(name)) return INJECTED_ERROR;
    Plan *next = &plans[card][planned[card]++ % QUEUED];
    memcpy(next->words, words, sizeof next->words);
    memcpy(next->reals, reals, sizeof next->reals);
    for (int at = 0; at < WORDS && getenv("MOCK_CANN_LOG"); at++) read_text(next->texts[at], words[at]);
    return 0;
}

static void write_real(FILE *log, double value) { isfinite(value) ? fprintf(log, "%.9g", value) : fputs("null", log); }

static void write_word(FILE *log, intptr_t word, const char *text) {
    Argument *given = (Argument *)word;
    uintptr_t place = word - (intptr_t)arguments;
    if (place >= sizeof arguments || place % sizeof *given || !given->kind) {
        *text ? fprintf(log, "\"%s\"", text) : fprintf(log, "%d", (int)word);
    } else if (given->kind == SCALAR) {
        write_real(log, get(given, 0));
    } else {
        if (given->kind == TENSOR) fprintf(log, "{\"dtype\": %d, \"shape\": ", given->dtype);
        fputc('[', log);
        for (int axis = 0; axis < given->rank; axis++) fprintf(log, axis ? ", %ld" : "%ld", given->shape[axis]);
        fputc(']', log);
        if (given->kind != TENSOR) return;
        fputs(", \"mask\": \"", log);
        int is_mask = given->dtype == BOOL && elements(given) <= SHOWN;
        for (int at = 0; is_mask && at < elements(given); at++) fputc('0' + (get(given, at) != 0), log);
        fputs("\"}", log);
    }
}

static void write_launch(const char *name, const Plan *made) {
    FILE *log = getenv("MOCK_CANN_LOG") ? fopen(getenv("MOCK_CANN_LOG"), "a") : NULL;
    if (!log) return;
    setvbuf(log, NULL, _IOFBF, 1 << 16);  // one write, since workers share the file
    fprintf(log, "{\"card\": %d, \"name\": \"%s\", \"words\": [", card, name);
    for (int at = 0; made && at < WORDS; at++) fputs(at ? ", " : "", log), write_word(log, made->words[at], made->texts[at]);
    fputs("], \"reals\": [", log);
    for (int at = 0; made && at < REALS; at++) fputs(at ? ", " : "", log), write_real(log, made->reals[at]);
    fputs("]}\n", log);
    fclose(log);
}

int launch(const char *name) {
    Plan *next = &plans[card][launched[card]++ % QUEUED];
    write_launch(name, next);
    if (injected(name)) return INJECTED_ERROR;
    compute(name, (Argument **)next->words);
    return 0;
}

// The older route, by an operator's name.
int aclopCompileAndExecute(const char *name, int count, void *kinds, Argument **inputs, int results, void *result_kinds,
                           Argument **outputs) {
    write_launch(name, NULL);
    if (!strcmp(name, "Identity")) memmove(outputs[0]->data, inputs[0]->data, inputs[0]->shape[0]);  // a format's cast
    return injected(name);
}
extern __typeof(aclopCompileAndExecute) __attribute__((alias("aclopCompileAndExecute"))) aclopCompileAndExecuteV2;
