// As much of CPython's stable ABI as native.c needs. So one build serves every release of Python,
// and no machine needs its headers.
#pragma once
#include <stddef.h>

typedef struct object object;
typedef ptrdiff_t number;

extern object _Py_NoneStruct, PyLong_Type, *PyExc_MemoryError, *PyExc_TypeError;
#define NONE (&_Py_NoneStruct)
#define IS_EQUAL 2  // as a comparison

void Py_IncRef(object *), Py_DecRef(object *);  // they take NULL
void *PyEval_SaveThread(void), PyEval_RestoreThread(void *);
object *PyErr_Occurred(void), *PyErr_Format(object *, const char *, ...);
int PyErr_ExceptionMatches(object *);
void PyErr_Clear(void);

object *PyObject_Vectorcall(object *, object *const *, size_t, object *);
object *PyObject_VectorcallMethod(object *, object *const *, size_t, object *);
object *PyObject_Call(object *, object *, object *);
object *PyObject_Type(object *), *PyObject_GetAttr(object *, object *);
int PyObject_SetAttr(object *, object *, object *);
int PyObject_RichCompareBool(object *, object *, int);

object *PyLong_FromSsize_t(number), *PyBytes_FromStringAndSize(const char *, number);
number PyLong_AsSsize_t(object *), PyTuple_Size(object *);
object *PyTuple_GetItem(object *, number), *PyDict_GetItemWithError(object *, object *);
char *PyBytes_AsString(object *);
object *PyUnicode_InternFromString(const char *);
int PyUnicode_CompareWithASCIIString(object *, const char *);

// Its instance keeps it alive.
static inline object *type_of(object *instance) {
    object *type = PyObject_Type(instance);
    Py_DecRef(type);
    return type;
}

// `held` is what the function was made with. The keywords' values follow the other arguments.
typedef object *function(object *held, object *const *given, number count, object *keywords);

struct method {
    const char *name;
    function *call;
    int convention;
    const char *doc;
};
#define FAST_WITH_KEYWORDS 0x82

object *PyCFunction_NewEx(struct method *, object *held, object *module);
