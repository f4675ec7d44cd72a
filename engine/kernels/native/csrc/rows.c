// Kernels that copy, scale, gate or normalise rows of activations.
#include "activation.h"
#include "pool.h"

static int64_t count_tasks(const context *c, const void *arguments) {
    return (void)arguments, count_row_tasks(c, 16);
}

static int copy_some_rows(const context *c, const void *arguments, int64_t task) {
    const copy_rows_arguments *a = arguments;
    const span rows = rows_of_task(c, task);
    for (int64_t row = rows.start; row < rows.stop; row++)
        memcpy(a->out + row * a->out_stride,
               a->source + (a->indices ? a->indices[row] : row) * a->source_stride,
               (size_t)a->width * sizeof(float));
    return 1;
}

const kernel copy_rows = {count_tasks, copy_some_rows};

static int scale_some_rows(const context *c, const void *arguments, int64_t task) {
    const scale_arguments *a = arguments;
    const span rows = rows_of_task(c, task);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const float *x = a->x + row * a->width;
        const float factor = (float)a->factor * (a->norm ? inverse_rms(x, a->width, (float)a->eps) : 1);
        float *out = a->out + row * a->width;
        EACH_PART(i, left, a->width, {
            vec v = vec_load_part(x + i, left, 0) * factor;
            if (a->norm) v *= vec_load_part(a->norm + i, left, 0);
            vec_store_part(out + i, a->accumulate ? v + vec_load_part(out + i, left, 0) : v, left);
        });
    }
    return 1;
}

const kernel scale_rows = {count_tasks, scale_some_rows};

static int gate_some_rows(const context *c, const void *arguments, int64_t task) {
    const gate_arguments *a = arguments;
    const span rows = rows_of_task(c, task);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const float *logits = a->logits + row * a->logits_width;
        float *x = a->x + row * a->width;
        EACH_PART(i, left, a->width, {
            const vec logit = a->logits_width == 1 ? vec_all(*logits) : vec_load_part(logits + i, left, 0);
            const vec gate = a->activates ? activated(logit, a->activation) : vec_sigmoid(logit);
            vec_store_part(x + i, vec_load_part(x + i, left, 0) * gate, left);
        });
    }
    return 1;
}

const kernel gate_rows = {count_tasks, gate_some_rows};

static int64_t count_rows(const context *c, const void *arguments) { return (void)arguments, c->rows; }

// tanh(x) is 2 * sigmoid(2 * x) - 1.
static int cap_row(const context *c, const void *arguments, int64_t row) {
    const soft_cap_arguments *a = arguments;
    const float cap = (float)a->cap;
    float *x = a->x + row * a->width;
    EACH_PART(i, left, a->width, {
        vec_store_part(x + i, (2 * vec_sigmoid(vec_load_part(x + i, left, 0) * (2 / cap)) - 1) * cap, left);
    });
    return (void)c, 1;
}

const kernel soft_cap = {count_rows, cap_row};

static int square_qk_rows(const context *c, const void *arguments, int64_t task) {
    const qk_norm_arguments *a = arguments;
    const span rows = rows_of_task(c, task);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        const float *q = a->qkv + row * a->width, *k = q + a->queries + a->copied_keys;
        a->mean_squares[2 * row] = sum_of_squares(q, a->queries) / (float)a->all_queries;
        a->mean_squares[2 * row + 1] = sum_of_squares(k, a->keys - a->copied_keys) / (float)a->all_keys;
    }
    return 1;
}

const kernel qk_mean_squares = {count_tasks, square_qk_rows};

static void normalize(float *x, const float *weight, int64_t n, float mean_square, float eps) {
    const float factor = 1 / sqrtf(mean_square + eps);
    for (int64_t i = 0; i < n; i++) x[i] = x[i] * factor * weight[i];
}

static int normalize_qk_rows(const context *c, const void *arguments, int64_t task) {
    const qk_norm_arguments *a = arguments;
    const span rows = rows_of_task(c, task);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        float *q = a->qkv + row * a->width;
        normalize(q, a->weight, a->queries, a->mean_squares[2 * row], (float)a->eps);
        normalize(q + a->queries, a->weight + a->queries, a->keys, a->mean_squares[2 * row + 1], (float)a->eps);
    }
    return 1;
}

const kernel normalize_qk = {count_tasks, normalize_qk_rows};
