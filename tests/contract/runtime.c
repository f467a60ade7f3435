// Cards, memory and streams. A card's memory is the host's, and its streams are never busy.
#include "mock.h"

__thread int card = -1;  // CANN keeps the current card by thread
static int is_open[CARDS];
enum { NO_SUCH_CARD = 107001, NO_CONTEXT = 107002, OUT_OF_MEMORY = 207001 };

const char *aclrtGetSocName(void) { return getenv("MOCK_CANN_CHIP") ?: "Ascend910B3"; }
const char *aclGetRecentErrMsg(void) { return "from the mock of CANN"; }
int aclGetCannAttribute(int attribute, int *has_inf_and_nan) { *has_inf_and_nan = 1; return 0; }
int aclGetDeviceCapability(uint32_t index, int capability, int64_t *cores) { *cores = 24; return 0; }
int aclsysGetVersionStr(const char *package, char *version) { strcpy(version, getenv("MOCK_CANN_VERSION") ?: "9.1.0"); return 0; }
int aclsysGetCANNVersion(int package, char *version) { return aclsysGetVersionStr("", version); }
size_t aclGetCompileoptSize(int option) { return sizeof "disable"; }
int aclGetCompileopt(int option, char *value) { strcpy(value, "disable"); return 0; }

int aclrtGetDeviceCount(uint32_t *count) { *count = CARDS; return 0; }
int aclrtSetDevice(int index) {
    if (index < 0 || index >= CARDS) return NO_SUCH_CARD;
    card = index;
    is_open[index] = 1;
    return 0;
}
int aclrtGetDevice(int *index) {
    if (card < 0) return NO_CONTEXT;
    *index = card;
    return 0;
}
int aclrtGetCurrentContext(intptr_t *context) { *context = card + 1; return card < 0 ? NO_CONTEXT : 0; }
int aclrtSetCurrentContext(intptr_t context) { return aclrtSetDevice(context - 1); }
int aclrtGetPrimaryCtxState(int index, uint32_t *flags, int *is_active) { *is_active = is_open[index]; return 0; }
int aclrtGetMemInfo(int kind, size_t *available, size_t *total) { *available = *total = 16ull << 30; return 0; }

static int allocate(void **memory, size_t bytes) {
    if (!(*memory = aligned_alloc(512, bytes + 512 - bytes % 512))) return OUT_OF_MEMORY;
    memset(*memory, 0xFF, bytes);  // NaN in every floating-point type
    return 0;
}
static int release(void *memory) { free(memory); return 0; }
static int fill(void *memory, size_t room, int byte, size_t bytes) { memset(memory, byte, bytes); return 0; }
static int move(void *to, size_t room, const void *from, size_t bytes) { memmove(to, from, bytes); return 0; }
static int new_handle(void **handle) { *handle = malloc(1); return 0; }
static int say_zero(void *handle, int *status) { *status = 0; return 0; }
static int say_one(void *handle, int *status) { *status = 1; return 0; }

#define AS(function, ...) extern __typeof(function) __attribute__((alias(#function))) __VA_ARGS__;
AS(allocate, aclrtMalloc, aclrtMallocAlign32, aclrtMallocWithCfg, aclrtMallocHost, aclrtMallocHostWithCfg)
AS(release, aclrtFree, aclrtFreeHost)
AS(fill, aclrtMemset, aclrtMemsetAsync)
AS(move, aclrtMemcpy, aclrtMemcpyAsync, aclrtMemcpyAsyncWithCondition)
AS(new_handle, aclrtCreateStream, aclrtCreateStreamWithConfig, aclrtCreateEventWithFlag, aclrtCreateEventExWithFlag)
AS(say_zero, aclrtStreamQuery, aclmdlRICaptureGetInfo)
AS(say_one, aclrtQueryEventStatus)
