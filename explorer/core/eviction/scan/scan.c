/* The scan on a CPU. `scan` in op.py states its rules. It runs in the calling thread. */

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* The arguments, in the order of `_Pass` in cpu.py. */
typedef struct {
    const float *logits;                     /* [rows, heads, tokens, width] */
    const int64_t *arrives, *expiry, *opens; /* [rows, columns], as are the next two */
    const uint8_t *is_pinned;
    const float *scores;
    const int64_t *capacity, *floor;         /* [rows] */
    int64_t *until;                          /* a result: [rows, columns] */
    float *history;                          /* a result: [rows, steps, columns] */
    int64_t rows, heads, tokens, width;      /* width is columns + 1 with a learned sink */
    int64_t row_stride, head_stride, token_stride;
    int64_t columns, steps, team;            /* steps is tokens, or 1 */
    float decay, tie;
} Pass;

/* One row of the team that is being scanned. Its arrays are [columns]. */
typedef struct {
    int64_t index;
    const int64_t *arrives, *opens;
    int64_t *until;
    int32_t *is_pinned; /* as wide as a float, so that loops over both use whole vectors */
    int32_t *is_seen;
    float *scores;
    float *stakes; /* a candidate's score, and infinity for every other key */
    float least;   /* the lowest stake */
    int64_t count;
} Row;

/* e to the power of x <= 0, within float32's rounding. Unlike expf, it vectorises. */
static inline float exponential(float x) {
    /* x = n ln 2 + r. Adding 1.5 * 2^23 rounds n, and leaves it in the sum's lowest bits. */
    const float shift = 12582912.0f;
    union { float value; uint32_t bits; } sum = {x * 1.44269504f + shift}, two_to_the_n;
    float n = sum.value - shift;
    float r = x - n * 0.693359375f + n * 2.12194440e-4f; /* ln 2 in two parts, the first exact */
    two_to_the_n.bits = (sum.bits + 127) << 23;

    float series = 1.0f / 5040;
    series = series * r + 1.0f / 720;
    series = series * r + 1.0f / 120;
    series = series * r + 1.0f / 24;
    series = series * r + 1.0f / 6;
    series = series * r + 1.0f / 2;
    series = series * r + 1.0f;
    series = series * r + 1.0f;
    return x < -87.0f ? 0.0f : series * two_to_the_n.value;
}

/* Add one head's softmax over the seen keys to `shares`. `weights` is scratch space. */
static void add_softmax(const Pass *pass, const float *logits, const int32_t *is_seen,
                        float *weights, float *shares) {
    const int64_t columns = pass->columns;
    const float sink = pass->width > columns ? logits[columns] : -INFINITY;

#pragma omp simd
    for (int64_t c = 0; c < columns; c++) {
        float logit = logits[c];
        weights[c] = is_seen[c] ? logit : -INFINITY;
    }

    float top = sink;
#pragma omp simd reduction(max : top)
    for (int64_t c = 0; c < columns; c++) top = weights[c] > top ? weights[c] : top;

    float total = exponential(sink - top);
#pragma omp simd reduction(+ : total)
    for (int64_t c = 0; c < columns; c++) {
        weights[c] = exponential(weights[c] - top);
        total += weights[c];
    }

    const float scale = 1.0f / total;
#pragma omp simd
    for (int64_t c = 0; c < columns; c++) shares[c] += weights[c] * scale;
}

/* Let the token attend, and update the scores. `scratch` is [2, columns]. */
static void score(const Pass *pass, const Row row, int64_t token, float *scratch) {
    const int64_t columns = pass->columns;
    const float *logits = pass->logits + row.index * pass->row_stride + token * pass->token_stride;
    float *shares = scratch + columns;

#pragma omp simd
    for (int64_t c = 0; c < columns; c++) {
        row.is_seen[c] = (row.arrives[c] <= token) & (token < row.until[c]);
        shares[c] = 0.0f;
    }
    for (int64_t head = 0; head < pass->heads; head++)
        add_softmax(pass, logits + head * pass->head_stride, row.is_seen, scratch, shares);

    const float decay = pass->decay;
    const float per_head = 1.0f / pass->heads;
#pragma omp simd
    for (int64_t c = 0; c < columns; c++) {
        float updated = decay * row.scores[c] + shares[c] * per_head;
        row.scores[c] = row.is_seen[c] & !row.is_pinned[c] ? updated : row.scores[c];
    }
}

/* Fill the row's stakes, and return how many of its keys count against the budget. */
static int64_t find_candidates(const Row row, int64_t columns, int64_t token) {
    int32_t count = 0;
#pragma omp simd reduction(+ : count)
    for (int64_t c = 0; c < columns; c++) {
        int32_t counts = row.is_seen[c] & !row.is_pinned[c] & (row.until[c] > token + 1);
        float stake = row.scores[c];
        row.stakes[c] = counts & (row.opens[c] <= token) ? stake : INFINITY;
        count += counts;
    }
    return count;
}

/* The lowest score of the row's candidates, or infinity if it has none. */
static float least_stake(const Pass *pass, const Row *row) {
    if (row->count <= pass->floor[row->index]) return INFINITY;
    const float *stakes = row->stakes;
    const int64_t columns = pass->columns;
    float least = INFINITY;
#pragma omp simd reduction(min : least)
    for (int64_t c = 0; c < columns; c++) least = stakes[c] < least ? stakes[c] : least;
    return least;
}

/* Evict one of the team's keys after this token. Return 0 if there is no candidate. */
static int evict(const Pass *pass, Row *team, int64_t token) {
    float least = INFINITY;
    for (Row *row = team; row < team + pass->team; row++)
        if (row->least < least) least = row->least;
    const float highest_tie = least * pass->tie;
    if (highest_tie == INFINITY) return 0;

    Row *loser = NULL;
    int64_t victim = 0;
    for (Row *row = team; row < team + pass->team; row++) {
        if (row->least > highest_tie) continue;
        for (int64_t c = 0; c < pass->columns; c++) {
            int ties = row->stakes[c] <= highest_tie;
            if (ties && (!loser || row->arrives[c] <= loser->arrives[victim])) {
                loser = row;
                victim = c;
            }
        }
    }
    if (!loser) return 0;

    loser->until[victim] = token + 1;
    loser->stakes[victim] = INFINITY;
    loser->count--;
    loser->least = least_stake(pass, loser);
    return 1;
}

static void scan_team(const Pass *pass, Row *team, float *scratch) {
    const int64_t columns = pass->columns;
    for (int64_t token = 0; token < pass->tokens; token++) {
        const int64_t step = token - (pass->tokens - pass->steps);
        int64_t excess = 0;
        for (Row *row = team; row < team + pass->team; row++) {
            score(pass, *row, token, scratch);
            if (step >= 0) {
                float *record = pass->history + (row->index * pass->steps + step) * columns;
                memcpy(record, row->scores, columns * sizeof(float));
            }
            row->count = find_candidates(*row, columns, token);
            row->least = least_stake(pass, row);
            excess += row->count - pass->capacity[row->index];
        }
        while (excess > 0 && evict(pass, team, token)) excess--;
    }
}

/* A row as it is before the pass. `flags` and `numbers` are [2, columns], for it to keep. */
static Row start_row(const Pass *pass, int64_t index, int32_t *flags, float *numbers) {
    const int64_t columns = pass->columns;
    const int64_t start = index * columns;
    Row row = {
        .index = index,
        .arrives = pass->arrives + start,
        .opens = pass->opens + start,
        .until = pass->until + start,
        .is_pinned = flags,
        .is_seen = flags + columns,
        .scores = numbers,
        .stakes = numbers + columns,
    };
    memcpy(row.until, pass->expiry + start, columns * sizeof(int64_t));
    memcpy(row.scores, pass->scores + start, columns * sizeof(float));
    for (int64_t c = 0; c < columns; c++) row.is_pinned[c] = pass->is_pinned[start + c] != 0;
    return row;
}

/* Return 0 if there is not enough memory. */
int scan(const Pass *pass) {
    const int64_t pair = 2 * pass->columns;
    Row *team = malloc(pass->team * sizeof(Row));
    int32_t *flags = malloc(pass->team * pair * sizeof(int32_t));
    float *numbers = malloc(pass->team * pair * sizeof(float));
    float *scratch = malloc(pair * sizeof(float));
    const int has_memory = team && flags && numbers && scratch;

    for (int64_t first = 0; has_memory && first < pass->rows; first += pass->team) {
        for (int64_t i = 0; i < pass->team; i++)
            team[i] = start_row(pass, first + i, flags + i * pair, numbers + i * pair);
        scan_team(pass, team, scratch);
    }
    free(team);
    free(flags);
    free(numbers);
    free(scratch);
    return has_memory;
}
