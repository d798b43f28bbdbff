// The steps of a repeated call, as functions for Python. Between two products the caches are cold,
// and the interpreter would take longer over them than a small layer's weight takes to read.
#include "torch_private.h"

#define HELD(place) PyTuple_GetItem(held, place)
#define MOST_OPERANDS 16
#define MOST_AXES 5

static object *data_ptr, *requires_grad, *calls;

// It drops its reference. After an error it gives 0.
static number value_of(object *integer) {
    const number value = integer ? PyLong_AsSsize_t(integer) : 0;
    Py_DecRef(integer);
    return value;
}

static object *kept(object *value) {
    Py_IncRef(value);
    return value;
}

// ------------------------------------------------------------------ a launch

enum { ENTRY_POINT, PLAN, OPERANDS, ALLOCATE, FORM, COUNT_THREADS };  // as launcher.py gives them

// Of a tensor, or given as a number.
static number address_of(object *tensor) {
    if (type_of(tensor) == &PyLong_Type) return PyLong_AsSsize_t(tensor);
    number address = 0;
    handle found = plain(tensor);
    if (tensor == NONE || (found && !get_address(found, &address)) || PyErr_Occurred()) return address;
    return value_of(PyObject_VectorcallMethod(data_ptr, &tensor, 1, NULL));
}

static number threads_for(object *held) {
    uint32_t threads;
    if (internals.library && !get_threads(&threads)) return threads;
    return value_of(PyObject_Vectorcall(HELD(COUNT_THREADS), NULL, 0, NULL));
}

static object *launch(object *held, object *const *given, number count, object *keywords) {
    const number named = keywords ? PyTuple_Size(keywords) : 0;
    if (named > 1 || (named && PyUnicode_CompareWithASCIIString(PyTuple_GetItem(keywords, 0), "out")))
        return PyErr_Format(PyExc_TypeError, "a launch has no keyword but `out`");
    number call[2 + MOST_OPERANDS] = {threads_for(held)};  // `struct call` of team.h
    const number operands = PyLong_AsSsize_t(HELD(OPERANDS));
    for (number i = 0; i < count && i < operands && i < MOST_OPERANDS; i++)
        call[2 + i] = address_of(given[i]);
    if (PyErr_Occurred()) return NULL;
    __builtin_prefetch((void *)call[3]);  // a packed weight's header comes while C is allocated
    object *out = named && given[count] != NONE ? kept(given[count])
                                                : PyObject_Call(HELD(ALLOCATE), HELD(FORM), NULL);
    if (!out) return NULL;
    call[1] = address_of(out);
    if (!PyErr_Occurred()) {
        int (*run)(const char *, const number *) = (void *)PyLong_AsSsize_t(HELD(ENTRY_POINT));
        const char *plan = PyBytes_AsString(HELD(PLAN));
        void *thread = PyEval_SaveThread();
        const int failed = run(plan, call);
        PyEval_RestoreThread(thread);
        if (!failed) return out;
        PyErr_Format(PyExc_MemoryError, "a CPU kernel could not allocate its packing buffers");
    }
    Py_DecRef(out);
    return NULL;
}

// ------------------------------------------------------------------ a shortcut

// As shortcuts.py gives them.
enum { FORWARD_STATE, LEVEL_NAME, BY_SIGNATURE, OTHERWISE };
enum { READ_SETTINGS, SETTINGS, LAUNCH, TALLY };

// Returns where it stopped writing, or NULL if the tensor is not plain.
static int64_t *describe_tensor(int64_t *to, object *tensor, bool heeds_gradients) {
    handle found = plain(tensor);
    int64_t rank, *sizes, *strides;
    int32_t dtype;
    number address;
    if (!found || get_rank(found, &rank) || rank > MOST_AXES || get_dtype(found, &dtype) ||
        get_sizes(found, &sizes) || get_strides(found, &strides) || get_address(found, &address))
        return NULL;
    const number trains = heeds_gradients && value_of(PyObject_GetAttr(tensor, requires_grad));
    *to++ = rank | trains << 4 | !address << 5 | (address & 15) << 8 | (int64_t)dtype << 16;
    for (int64_t axis = 0; axis < rank; axis++) *to++ = sizes[axis], *to++ = strides[axis];
    return to;
}

// Bytes that are equal for calls that one launch serves, on two tensors and a bias or None. It is
// None where it cannot tell, or where a mode would see the questions.
static object *signature(object *held, object *const *tensors, number count, object *keywords) {
    uint32_t threads;
    if (count != 3 || !internals.library || has_function_mode() || dispatch_modes() ||
        get_threads(&threads))
        return kept(NONE);
    const uint64_t *keys = thread_keys();
    const bool heeds_gradients = is_grad_enabled();
    object *level = PyDict_GetItemWithError(HELD(FORWARD_STATE), HELD(LEVEL_NAME));
    const bool is_forward = value_of(kept(level)) >= 0;
    int64_t facts[3 + 3 * (1 + 2 * MOST_AXES)], *end = facts;
    *end++ = keys[0], *end++ = keys[1], *end++ = heeds_gradients | is_forward << 1 | (int64_t)threads << 2;
    for (number i = 0; end && i < 2 + (tensors[2] != NONE); i++)
        end = describe_tensor(end, tensors[i], heeds_gradients);
    if (PyErr_Occurred()) return NULL;
    return end ? PyBytes_FromStringAndSize((char *)facts, (end - facts) * sizeof *facts) : kept(NONE);
}

// The shortcut's launch, which is then counted; or None if torch's settings have changed.
static object *follow(object *held, object *const *tensors) {
    if (HELD(READ_SETTINGS) != NONE) {
        object *settings = PyObject_Vectorcall(HELD(READ_SETTINGS), tensors, 1, NULL);
        const int are_equal = settings ? PyObject_RichCompareBool(settings, HELD(SETTINGS), IS_EQUAL) : -1;
        Py_DecRef(settings);
        if (are_equal < 1) return are_equal ? NULL : kept(NONE);
    }
    object *more = PyLong_FromSsize_t(value_of(PyObject_GetAttr(HELD(TALLY), calls)) + 1);
    const int failed = PyErr_Occurred() || PyObject_SetAttr(HELD(TALLY), calls, more);
    Py_DecRef(more);
    return failed ? NULL : kept(HELD(LAUNCH));
}

// Given a form and three tensors.
static object *take(object *held, object *const *given, number count, object *keywords) {
    object *key = signature(held, given + 1, count - 1, NULL);
    if (!key) return NULL;
    if (key == NONE) return Py_DecRef(key), PyObject_Vectorcall(HELD(OTHERWISE), given, count, keywords);
    object *by_form = kept(PyDict_GetItemWithError(HELD(BY_SIGNATURE), key));
    object *shortcut = by_form ? kept(PyDict_GetItemWithError(by_form, given[0])) : NULL;
    if (!shortcut && PyErr_ExceptionMatches(PyExc_TypeError)) PyErr_Clear();  // the form has no hash
    object *found = shortcut ? follow(shortcut, given + 1) : PyErr_Occurred() ? NULL : kept(NONE);
    Py_DecRef(shortcut), Py_DecRef(by_form), Py_DecRef(key);
    return found;
}

// ------------------------------------------------------------------ for native.py

static struct method methods[] = {
    {"launch", launch, FAST_WITH_KEYWORDS},
    {"signature", signature, FAST_WITH_KEYWORDS},
    {"take", take, FAST_WITH_KEYWORDS},
};

object *make_function(const struct internals *torch, int which, object *held) {
    if (!calls) {
        link_torch(torch);
        data_ptr = PyUnicode_InternFromString("data_ptr");
        requires_grad = PyUnicode_InternFromString("requires_grad");
        calls = PyUnicode_InternFromString("calls");
    }
    return PyCFunction_NewEx(methods + which, held, NULL);
}
