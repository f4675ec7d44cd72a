// The recurrent mixers. common/model/recurrent.py has the formulas.
//
// A task is one head of one chunk. It copies the head's state to its scratch, takes the tokens one at a time,
// and copies the state out wherever the step wants it saved. The state is float32 throughout, so no bit of a
// result depends on where a chunk ends.
#include "kv_cache.h"
#include "pool.h"

#define UNIT_LENGTH_EPS 1e-6f

enum { COLUMN_VECS = 4 };  // of the matrix at a time: that many sums are independent of each other

// Computes one row of one head. `work` has room for the head's channels.
typedef void row_function(const convolution_arguments *, int64_t head, int64_t row, float *state, float *work);

int64_t state_scratch_bytes(int64_t head_rows, int64_t channels) {
    return (head_rows * STATE_ROW + channels) * (int64_t)sizeof(float);
}

static void copy_head_state(const context *c, const convolution_arguments *a, const int32_t *pages, int64_t head,
                            int to_cache) {
    const int64_t page_rows = a->cache.state_page_rows;
    for (int64_t done = 0, count; done < a->head_rows; done += count) {
        const int64_t row = head * a->head_rows + done, page = pages[a->first_page + row / page_rows];
        count = MIN(page_rows - row % page_rows, a->head_rows - done);
        copy_state_rows(&a->cache, a->layer, page * c->batch->block_size, row % page_rows, count,
                        (float *)c->scratch + done * STATE_ROW, to_cache);
    }
}

static int64_t count_tasks(const context *c, const void *arguments) {
    return ((const convolution_arguments *)arguments)->heads * c->batch->chunks;
}

INLINE int run_head(const context *c, const convolution_arguments *a, int64_t task, row_function *compute) {
    const batch *b = c->batch;
    const int64_t chunk = task / a->heads, head = task % a->heads;
    float *state = (float *)c->scratch, *work = state + a->head_rows * STATE_ROW;
    if (b->start_positions[chunk]) copy_head_state(c, a, b->state_loads + chunk * b->state_pages, head, 0);
    else memset(state, 0, (size_t)(work - state) * sizeof(float));
    int64_t save = 0;
    while (save < b->num_saves && b->save_rows[save] < b->row_starts[chunk]) save++;
    for (int64_t row = b->row_starts[chunk]; row < b->row_starts[chunk + 1]; row++) {
        compute(a, head, row, state, work);
        for (; save < b->num_saves && b->save_rows[save] == row; save++)
            copy_head_state(c, a, b->state_saves + save * b->state_pages, head, 1);
    }
    return 1;
}

// Replaces a head's channels `x` by their convolution, and moves them into the `history` of last inputs.
INLINE void convolve_in_place(const convolution_arguments *a, int64_t head, float *history, float *x, int silu) {
    const int64_t n = a->channels, last = a->taps - 1;
    const float *weights = a->weights + head * a->taps * n;
    EACH_PART(i, left, n, {
        vec sum = vec_load_part(a->bias + head * n + i, left, 0);
        for (int64_t tap = 0; tap <= last; tap++) {
            const vec input = vec_load_part((tap < last ? history + tap * n : x) + i, left, 0);
            sum = vec_fma(vec_load_part(weights + tap * n + i, left, 0), input, sum);
            if (tap) vec_store_part(history + (tap - 1) * n + i, input, left);
        }
        vec_store_part(x + i, silu ? sum * vec_sigmoid(sum) : sum, left);
    });
}

static void convolve_row(const convolution_arguments *a, int64_t head, int64_t row, float *state, float *work) {
    const int64_t n = a->channels, width = a->heads * n;
    const float *b = a->x + row * 3 * width + head * n, *c = b + width, *x = c + width;
    for (int64_t i = 0; i < n; i++) work[i] = b[i] * x[i];
    convolve_in_place(a, head, state, work, 0);
    for (int64_t i = 0; i < n; i++) a->out[row * width + head * n + i] = c[i] * work[i];
}

static int convolve_head(const context *c, const void *arguments, int64_t task) {
    return run_head(c, arguments, task, convolve_row);
}

const kernel convolve = {count_tasks, convolve_head};

// One token's inputs to one head.
typedef struct {
    const float *q, *k, *v;
    float decay, strength;  // the factors of the old state and of u
    int64_t key_size, value_size, is_delta;
} token;

// Updates `vecs` vectors of each row of the matrix from `column` on, and gives those columns of the output.
// Only a lone vector may have fewer than LANES `lanes`.
INLINE void update_columns(const token *t, float *restrict matrix, float *out, int64_t column, int vecs,
                           int64_t lanes) {
    vec u[COLUMN_VECS] = {0}, sums[COLUMN_VECS] = {0};
    const float *restrict q = t->q, *restrict k = t->k;
    const int64_t rows = t->key_size, stride = t->value_size;
    const vec decay = vec_all(t->decay);
    matrix += column;
    for (int64_t i = 0; i < (t->is_delta ? rows : 0); i++)
        for (int v = 0; v < vecs; v++)
            u[v] = vec_fma(vec_load_part(matrix + i * stride + v * LANES, lanes, 0), vec_all(k[i]), u[v]);
    for (int v = 0; v < vecs; v++)
        u[v] = (vec_load_part(t->v + column + v * LANES, lanes, 0) - u[v] * decay) * t->strength;
    for (int64_t i = 0; i < rows; i++)
        for (int v = 0; v < vecs; v++) {
            float *at = matrix + i * stride + v * LANES;
            const vec updated = vec_fma(u[v], vec_all(k[i]), vec_load_part(at, lanes, 0) * decay);
            vec_store_part(at, updated, lanes);
            sums[v] = vec_fma(updated, vec_all(q[i]), sums[v]);
        }
    for (int v = 0; v < vecs; v++) vec_store_part(out + column + v * LANES, sums[v], lanes);
}

static void update_matrix(const token *t, float *matrix, float *out) {
    int64_t column = 0;
    for (; column + COLUMN_VECS * LANES <= t->value_size; column += COLUMN_VECS * LANES)
        update_columns(t, matrix, out, column, COLUMN_VECS, LANES);
    for (; column < t->value_size; column += LANES)
        update_columns(t, matrix, out, column, 1, t->value_size - column);
}

static void set_length(float *x, int64_t n, float length) {
    const float factor = length / sqrtf(sum_of_squares(x, n) + UNIT_LENGTH_EPS);
    for (int64_t i = 0; i < n; i++) x[i] *= factor;
}

static void recur_row(const convolution_arguments *conv, int64_t head, int64_t row, float *state, float *work) {
    const recurrence_arguments *a = (const recurrence_arguments *)conv;
    const int64_t heads = conv->heads, key_size = a->key_size, size = conv->channels - 2 * key_size;
    const int64_t keys = (a->key_heads[heads - 1] + 1) * key_size, values = heads * size, is_delta = !a->skip;
    const float *x = conv->x + row * 2 * (keys + values), *z = x + 2 * keys + values + head * size;
    float *q = work, *k = q + key_size, *v = k + key_size, *out = conv->out + row * values + head * size;
    memcpy(q, x + a->key_heads[head] * key_size, (size_t)key_size * sizeof(float));
    memcpy(k, x + keys + a->key_heads[head] * key_size, (size_t)key_size * sizeof(float));
    memcpy(v, z - values, (size_t)size * sizeof(float));
    convolve_in_place(conv, head, state + key_size * size, work, 1);

    const float *scalars = a->scalars + row * heads * (1 + is_delta) + head, shifted = *scalars + a->step_bias[head];
    const float softplus = MAX(shifted, 0) + log1pf(expf(-fabsf(shifted)));
    const float step = MIN(MAX(softplus, (float)a->min_step), (float)a->max_step);
    token t = {q, k, v, expf(a->decay[head] * step), step, key_size, size, is_delta};
    if (is_delta) {
        set_length(q, key_size, 1 / sqrtf((float)key_size));
        set_length(k, key_size, 1);
        t.strength = 1 / (1 + expf(-scalars[heads]));
    }
    update_matrix(&t, state, out);

    float *squares = a->squares + row * a->num_squares + a->first_head + head;
    if (is_delta) *squares = sum_of_squares(out, size);
    EACH_PART(i, left, size, {
        vec y = vec_load_part(out + i, left, 0), gate = vec_load_part(z + i, left, 0);
        if (!is_delta) y = vec_fma(vec_all(a->skip[head]), vec_load_part(v + i, left, 0), y);
        vec_store_part(out + i, y * gate * vec_sigmoid(gate), left);
    });
    if (!is_delta) *squares = sum_of_squares(out, size);
}

static int recur_head(const context *c, const void *arguments, int64_t task) {
    return run_head(c, arguments, task, recur_row);
}

const kernel recur = {count_tasks, recur_head};

static int64_t count_norm_tasks(const context *c, const void *arguments) {
    return (void)arguments, count_row_tasks(c, 16);
}

static int normalize_rows(const context *c, const void *arguments, int64_t task) {
    const head_norm_arguments *a = arguments;
    const int64_t size = a->head_size, group = a->group_heads;
    const span rows = rows_of_task(c, task);
    for (int64_t row = rows.start; row < rows.stop; row++) {
        float *x = a->x + row * a->heads * size, factor = 0;
        for (int64_t head = 0, number = a->first_head; head < a->heads; head++, number++) {
            if (!head || number % group == 0) {
                float sum = 0;
                for (int64_t i = 0; i < group; i++) sum += a->squares[row * a->num_squares + number / group * group + i];
                factor = 1 / sqrtf(sum / (float)(group * size) + (float)a->eps);
            }
            for (int64_t i = head * size; i < (head + 1) * size; i++) x[i] = x[i] * factor * a->weight[i];
        }
    }
    return 1;
}

const kernel normalize_heads = {count_norm_tasks, normalize_rows};
