// Paged attention, the same for prefill and decode.
//
// A query has a partial result for each segment of positions that it sees. These are merged in pairs, up a
// binary tree over the segments' numbers. The tree is fixed, and merging with a result that saw nothing changes
// no bit. So a query's result is the same whichever queries it was computed with, and whether one task computed
// the whole tree or several computed its subtrees. attention_plan.c uses that freedom: queries of sequences that
// share a segment read it together, and a long context is divided among the threads.
#include "attention_segment.h"

enum {
    TREE_LEVELS = 32 - __builtin_ctz(SEGMENT_TOKENS),  // positions have 31 bits
    PARTIALS_PER_MERGE_TASK = 256,
};

// One KV head's queries of a set.
typedef struct {
    const attention_arguments *a;
    const batch *batch;
    const query_set *set;
    int64_t head, queries, stride;  // the last is partial_floats
    span visible[TASK_QUERIES];
    int32_t chunk[TASK_QUERIES], row[TASK_QUERIES], query_head[TASK_QUERIES];
    int32_t shared[TASK_QUERIES];  // the segments that it has in common with the query before it
    float *q, *scores;
} task;

int64_t attention_scratch_bytes(int64_t head_size) {
    const int64_t floats = query_floats(head_size) + SCORE_STRIDE + TREE_LEVELS * partial_floats(head_size);
    return TASK_QUERIES * floats * (int64_t)sizeof(float);
}

// A head with fewer query heads than the plan's group has the same part of its own queries.
static void init_task(task *t, const context *c, const attention_arguments *a, int64_t head, const query_set *set) {
    const batch *b = c->batch;
    const int64_t group = a->head_starts[head + 1] - a->head_starts[head];
    const int64_t first = set->queries.start * group / a->plan->group;
    t->a = a, t->batch = b, t->set = set, t->head = head;
    t->queries = set->queries.stop * group / a->plan->group - first;
    t->stride = partial_floats(a->cache.head_size);
    const sorted_chunk *chunk = a->plan->chunks + set->first_chunk;
    for (int64_t i = 0; i < t->queries; i++) {
        const int64_t row = (first + i) / group;
        for (t->shared[i] = INT32_MAX; row >= chunk[1].first_row;) t->shared[i] = (int32_t)(++chunk)->shared;
        t->chunk[i] = (int32_t)chunk->chunk;
        t->row[i] = (int32_t)(b->row_starts[chunk->chunk] + row - chunk->first_row);
        t->query_head[i] = (int32_t)(a->head_starts[head] + (first + i) % group);
        t->visible[i] = visible_positions(a, b->start_positions[chunk->chunk] + row - chunk->first_row);
    }
}

static void load_queries(const task *t) {
    const int64_t size = t->a->cache.head_size;
    for (int64_t i = 0; i < t->queries; i++) {
        const float *q = qkv_row(t->a, t->row[i]) + t->query_head[i] * size;
        for (int64_t j = 0; j < size; j += LANES)
            store_operand(t->a->cache.type, t->q + i * query_floats(size), j, vec_load_part(q + j, size - j, 0));
    }
}

static void clear_partial(const task *t, float *partial) {
    memset(partial, 0, (size_t)t->stride * sizeof(float));
    vec_store(partial + t->stride - LANES, vec_all(-INFINITY));
}

INLINE void merge_partial(float *into, const float *other, int64_t stride, float scale) {
    const vec first = vec_load(into + stride - LANES), second = vec_load(other + stride - LANES);
    const vec highest = vec_max(first, second);
    const float in_base_2 = scale * (float)M_LOG2E;
    const vec keep = vec_exp2((first - highest) * in_base_2), add = vec_exp2((second - highest) * in_base_2);
    for (int64_t i = 0; i < stride - LANES; i += LANES)
        vec_store(into + i, vec_load(into + i) * keep + vec_load(other + i) * add);
    vec_store(into + stride - LANES, highest);
}

static void write_result(const task *t, int64_t query, const float *partial) {
    const attention_arguments *a = t->a;
    const int64_t size = a->cache.head_size;
    float total = vec_sum(vec_load(partial + t->stride - 2 * LANES));
    if (a->sinks)
        total += vec_exp(vec_all(a->sinks[t->query_head[query]] - partial[t->stride - 1] * score_scale(&a->cache)))[0];
    float *out = a->out + (t->row[query] * query_heads(a) + t->query_head[query]) * size;
    for (int64_t i = 0; i < size; i += LANES)
        vec_store_part(out + i, vec_load(partial + i) * (kv_factor(&a->cache) / total), size - i);
}

// Computes the subtree of `width` segments from `first` on. `out` has a place for each of the task's queries,
// and `spare` has as many for each level below.
static void attend_to_subtree(const task *t, span queries, int64_t first, int64_t width, float *out, float *spare) {
    for (int64_t start = queries.start, stop; start < queries.stop; start = stop) {
        span seen = t->visible[start];
        for (stop = start + 1; stop < queries.stop && t->shared[stop] > first; stop++)
            seen = covering(seen, t->visible[stop]);
        const span together = {start, stop};
        const int64_t half = width / 2, middle = (first + half) * SEGMENT_TOKENS;
        if (seen.stop <= first * SEGMENT_TOKENS || seen.start >= (first + width) * SEGMENT_TOKENS) {
            for (int64_t i = start; i < stop; i++) clear_partial(t, out + i * t->stride);
        } else if (width == 1) {
            attend_to_segment(&(segment_work){
                t->a, t->batch, t->head, t->chunk[start], first, stop - start, t->visible + start, seen,
                t->q + start * query_floats(t->a->cache.head_size), t->scores, out + start * t->stride});
        } else if (seen.stop <= middle || seen.start >= middle) {
            attend_to_subtree(t, together, seen.stop <= middle ? first : first + half, half, out, spare);
        } else {
            attend_to_subtree(t, together, first, half, out, spare);
            attend_to_subtree(t, together, first + half, half, spare, spare + t->queries * t->stride);
            const float scale = score_scale(&t->a->cache);
            for (int64_t i = start; i < stop; i++)
                merge_partial(out + i * t->stride, spare + i * t->stride, t->stride, scale);
        }
    }
}

// Where the set's task for these segments leaves its results.
static float *partials_of(const task *t, int64_t segment) {
    const query_set *s = t->set;
    const int64_t index = segment / s->width - s->segments.start / s->width;
    const int64_t place = s->first_partial + index * (s->queries.stop - s->queries.start);
    return t->a->plan->partials + (t->head * t->a->plan->num_partials + place) * t->stride;
}

static int64_t count_tasks(const context *c, const void *arguments) {
    const attention_arguments *a = arguments;
    return a->cache.heads * plan_attention(c, a)->tasks;
}

// Tasks are numbered by head, then set, then segment.
static int run_task(const context *c, const void *arguments, int64_t number) {
    const attention_arguments *a = arguments;
    const attention_plan *p = a->plan;
    const int64_t in_head = number % p->tasks;
    const query_set *set = p->sets;
    for (const query_set *end = set + p->num_sets; end - set > 1;) {  // a binary search
        const query_set *middle = set + (end - set) / 2;
        *(middle->first_task <= in_head ? &set : &end) = middle;
    }
    task t;
    init_task(&t, c, a, number / p->tasks, set);
    t.q = (float *)c->scratch;
    t.scores = t.q + t.queries * query_floats(a->cache.head_size);
    load_queries(&t);
    const int64_t first = (set->segments.start / set->width + in_head - set->first_task) * set->width;
    float *own = t.scores + t.queries * SCORE_STRIDE, *out = set->tasks > 1 ? partials_of(&t, first) : own;
    attend_to_subtree(&t, (span){0, t.queries}, first, set->width, out, own + t.queries * t.stride);
    if (set->tasks == 1)
        for (int64_t i = 0; i < t.queries; i++) write_result(&t, i, out + i * t.stride);
    return 1;
}

const kernel attend = {count_tasks, run_task};

// Merges the levels of the tree that are above the set's tasks, in place.
static float *merge_subtrees(const task *t, int64_t query, int64_t first, int64_t width) {
    const span segments = t->set->segments;
    const int64_t half = width / 2, middle = first + half;
    if (width == t->set->width) return partials_of(t, first) + query * t->stride;
    if (segments.stop <= middle || segments.start >= middle)
        return merge_subtrees(t, query, segments.stop <= middle ? first : middle, half);
    float *left = merge_subtrees(t, query, first, half);
    merge_partial(left, merge_subtrees(t, query, middle, half), t->stride, score_scale(&t->a->cache));
    return left;
}

static int64_t count_merge_tasks(const context *c, const void *arguments) {
    const attention_arguments *a = arguments;
    return MIN(ceil_div(a->cache.heads * a->plan->num_partials, PARTIALS_PER_MERGE_TASK), c->threads);
}

// The queries of the divided sets are dealt to the tasks in turn.
static int run_merge_task(const context *c, const void *arguments, int64_t number) {
    const attention_arguments *a = arguments;
    int64_t query = number;
    for (const query_set *set = a->plan->sets; set < a->plan->sets + a->plan->num_sets; set++)
        for (int64_t head = 0; head < a->cache.heads && set->tasks > 1; head++) {
            task t;
            init_task(&t, c, a, head, set);
            for (; query < t.queries; query += c->tasks)
                write_result(&t, query, merge_subtrees(&t, query, 0, tree_width(set)));
            query -= t.queries;
        }
    return 1;
}

const kernel merge_attention = {count_merge_tasks, run_merge_task};
