// Reading a tensor and the thread's modes from torch's own memory. Each answer takes a few
// nanoseconds, where the same question in Python takes fifty.
#pragma once
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>

#include "cpython.h"

typedef char *const *handle;  // a `Tensor *`, which points at the address of its implementation

// native.py finds these, and checks them. It is all 0 on a torch that we cannot read.
static struct internals {
    void *library;
    number handle_offset, keys_offset;
    object *plain_types[2];
    uint64_t plain_keys[2];
} internals;

// The first seven are of torch's stable ABI. Those that return an int give 0 unless they fail.
static int (*get_address)(handle, number *), (*get_dtype)(handle, int32_t *);
static int (*get_rank)(handle, int64_t *), (*get_threads)(uint32_t *);
static int (*get_sizes)(handle, int64_t **), (*get_strides)(handle, int64_t **);
static bool (*is_grad_enabled)(void), (*has_function_mode)(void);
static int64_t (*dispatch_modes)(void);

// The keys that this thread includes and excludes. They show autocast, tracing and torch.func.
static const uint64_t *thread_keys(void) {
    static __thread const uint64_t *keys;
    if (!keys) keys = dlsym(internals.library, "_ZN3c104impl26raw_local_dispatch_key_setE");
    return keys;
}

static void link_torch(const struct internals *given) {
    void *library = given->library;
    internals = *given;
    if (!(library && thread_keys() &&
          (get_address = dlsym(library, "aoti_torch_get_data_ptr")) &&
          (get_dtype = dlsym(library, "aoti_torch_get_dtype")) &&
          (get_rank = dlsym(library, "aoti_torch_get_dim")) &&
          (get_threads = dlsym(library, "torch_get_num_threads")) &&
          (get_sizes = dlsym(library, "aoti_torch_get_sizes")) &&
          (get_strides = dlsym(library, "aoti_torch_get_strides")) &&
          (is_grad_enabled = dlsym(library, "aoti_torch_grad_mode_is_enabled")) &&
          (has_function_mode = dlsym(library, "_ZN2at4impl27torch_function_mode_enabledEv")) &&
          (dispatch_modes = dlsym(library, "_ZN3c104impl20TorchDispatchModeTLS9stack_lenEv"))))
        internals = (struct internals){0};
}

// NULL unless it is a dense tensor on the CPU, of no subclass, and with no lazy sign or wrapper.
static handle plain(object *tensor) {
    object *type = type_of(tensor);
    if (type != internals.plain_types[0] && type != internals.plain_types[1]) return NULL;
    handle found = (handle)((char *)tensor + internals.handle_offset);
    const uint64_t keys = *(const uint64_t *)(*found + internals.keys_offset);
    return keys == internals.plain_keys[0] || keys == internals.plain_keys[1] ? found : NULL;
}
