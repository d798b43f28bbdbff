// The elements of A and B as a call holds them, and the one place where they become floats.
//
// Whatever packs, gathers or walks an operand reads it through `decode`. Only tiles.h does not: it
// reads floats, so an operand of any other type must be packed.
#pragma once
#include "vector.h"

typedef float element;

enum span { ONE, WHOLE, SOME };  // a float; a vector; its lanes `which`, over `rest`

#define decode(from, span, rest, which)         \
    __builtin_choose_expr(span == ONE, *(from), \
                          span == WHOLE ? load(from) : load_lanes(rest, from, which))

#define DECODE_ONE(from) decode(from, ONE, (vec){0}, 0)
#define DECODE(from) decode(from, WHOLE, (vec){0}, 0)
#define DECODE_LANES(rest, from, which) decode(from, SOME, rest, which)
