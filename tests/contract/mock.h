// A mock of CANN's libraries, on which the real torch_npu runs. It shows which entry points a call reaches, and with
// what. It says nothing of Ascend's numbers. CONTRIBUTING.md lists its variables.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CARDS = 2, RANK = 16, WORDS = 40, REALS = 8 };
enum { FLOAT = 0, HALF = 1, BOOL = 12, DOUBLE = 11, BFLOAT = 27 };  // aclDataType

typedef struct {
    enum { TENSOR = 1, INTEGERS, SCALAR, OPAQUE } kind;
    int dtype, rank;
    int64_t shape[RANK], strides[RANK], offset;
    char *data, value[16];
} Argument;

// An aclnn op's parameters, whatever they are. Both ABIs pass integers and reals apart, and the integers that do not
// fit in registers on the stack. Those beyond the op's own are rubbish, and no test reads them.
#define EIGHT(type, p) type p##0, type p##1, type p##2, type p##3, type p##4, type p##5, type p##6, type p##7
#define NAMES(p) p##0, p##1, p##2, p##3, p##4, p##5, p##6, p##7
#define ACLNN(op) \
    int op##GetWorkspaceSize(EIGHT(double, r), EIGHT(intptr_t, a), EIGHT(intptr_t, b), EIGHT(intptr_t, c), \
                             EIGHT(intptr_t, d), EIGHT(intptr_t, e)) { \
        intptr_t words[WORDS] = {NAMES(a), NAMES(b), NAMES(c), NAMES(d), NAMES(e)}; \
        return plan(#op "GetWorkspaceSize", words, (double[REALS]){NAMES(r)}); \
    } \
    int op(void) { return launch(#op); }

int plan(const char *name, const intptr_t *words, const double *reals);
int launch(const char *name);
void compute(const char *name, Argument **given);
int64_t elements(const Argument *tensor);
double get(const Argument *tensor, int64_t index);
int is_set(const char *variable, const char *name);

extern __thread int card;
