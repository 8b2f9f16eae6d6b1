/* The loops of a batch that numpy is slow at. `fallback.py` says what each must give.
 *
 * It is plain C that ctypes calls without the GIL. A function that is given indices checks them
 * all, and returns BAD_INDEX for one that is out of range.
 */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

typedef int64_t i64;
typedef uint64_t u64;
enum { BAD_INDEX = -1, NO_MEMORY = -2, ZEROS = -1, BLOCK = 32, LINE = 64, AHEAD = 12 };
/* An output this large would only push the tables out of the processor's cache. */
enum { UNCACHED_FROM = 4 << 20 };

static inline void copy(char *to, const char *from, i64 size) {
    if (size == 4) memcpy(to, from, 4);
    else if (size == 1) *to = *from;
    else if (size == 8) memcpy(to, from, 8);
    else memcpy(to, from, size);
}

/* `layouts` is [2][fields][sources]: the address of row 0, and the step to the next row. */
i64 gather(i64 fields, i64 sources, const i64 *layouts, const i64 *limits, const i64 *sizes,
           char *const *outs, i64 total, i64 n, const i64 *source, const i64 *start,
           const i64 *count) {
    for (i64 i = 0; i < n; i++) {
        if (source[i] < 0 || source[i] >= sources || start[i] < 0 || count[i] < 0 ||
            count[i] > total || start[i] > limits[source[i]] - count[i])
            return BAD_INDEX;
        total -= count[i];
    }
    if (total) return BAD_INDEX;
    for (i64 field = 0; field < fields; field++) {
        const i64 *address = layouts + field * sources, *step = address + fields * sources;
        const i64 size = sizes[field];
        char *out = outs[field];
        for (i64 i = 0; i < n && size; i++) {
            if (i + AHEAD < n) {
                const i64 s = source[i + AHEAD], bytes = count[i + AHEAD] * step[s];
                const i64 next = address[s] + start[i + AHEAD] * step[s];
                for (i64 at = next & -LINE; at < next + bytes && at < next + 8 * LINE; at += LINE)
                    __builtin_prefetch((const char *)at);
            }
            const i64 stride = step[source[i]];
            const char *from = (const char *)(address[source[i]] + start[i] * stride);
            if (stride == size) copy(out, from, count[i] * size);
            else for (i64 r = 0; r < count[i]; r++) copy(out + r * size, from + r * stride, size);
            out += count[i] * size;
        }
    }
    return 0;
}

typedef struct {
    const uint16_t *index;
    const i64 *starts;
    const char *blocks;
    i64 rows, group_rows;
} Table;

static inline void copy_block(char *to, const char *from, int uncached) {
#ifdef __SSE2__
    if (uncached) {
        _mm_stream_si128((__m128i *)to, _mm_loadu_si128((const __m128i *)from));
        _mm_stream_si128((__m128i *)to + 1, _mm_loadu_si128((const __m128i *)from + 1));
        return;
    }
#endif
    (void)uncached;
    memcpy(to, from, BLOCK);
}

static inline int decode_row(const Table *table, i64 row, i64 size, char *out, int uncached) {
    const i64 width = (size + BLOCK - 1) / BLOCK, whole = size / BLOCK;
    const i64 *bounds = table->starts + row / table->group_rows;
    const uint16_t *index = table->index + row * width;
    const char *blocks = table->blocks + bounds[0] * BLOCK;
    uint16_t greatest = 0;
    for (i64 i = 0; i < width; i++) greatest = index[i] > greatest ? index[i] : greatest;
    if (greatest >= bounds[1] - bounds[0]) return BAD_INDEX;
    /* The next row's blocks are fetched meanwhile. A prefetch of a wrong address is harmless. */
    const uint16_t *next = row + 1 < table->rows ? index + width : index;
    for (i64 i = 0; i < whole; i++) {
        __builtin_prefetch((const char *)((uintptr_t)blocks + next[i] * BLOCK));
        copy_block(out + i * BLOCK, blocks + index[i] * BLOCK, uncached);
    }
    if (whole < width) memcpy(out + whole * BLOCK, blocks + index[whole] * BLOCK, size % BLOCK);
    return 0;
}

/* `copies` is [n][3]: a key, a first row and a count. Returns how many it left to the caller. */
i64 decode(const Table *tables, i64 table_count, const i64 *copies, i64 n, i64 size, char *out,
           i64 total) {
    const int uncached = total * size >= UNCACHED_FROM && !(((uintptr_t)out | size) & 15);
    i64 left = 0;
    for (; n > 0; n--, copies += 3) {
        const i64 key = copies[0], first = copies[1], count = copies[2];
        if (count < 0 || count > total || key < ZEROS - table_count) return BAD_INDEX;
        if (key > ZEROS) left++;
        else if (key == ZEROS) memset(out, 0, count * size);
        else {
            const Table *table = tables + (ZEROS - 1 - key);
            if (first < 0 || first > table->rows - count) return BAD_INDEX;
            for (i64 r = 0; r < count; r++)
                if (uncached ? decode_row(table, first + r, size, out + r * size, 1)
                             : decode_row(table, first + r, size, out + r * size, 0))
                    return BAD_INDEX;
        }
        out += count * size, total -= count;
    }
#ifdef __SSE2__
    _mm_sfence();
#endif
    return total ? BAD_INDEX : left;
}

/* Of up to 65,536 blocks, writes the distinct ones in the order of their first use. */
i64 encode(const char *blocks, i64 n, uint16_t *index, char *distinct) {
    enum { BITS = 17, MOST = 1 << 16 };
    if (n > MOST) return BAD_INDEX;
    uint32_t *slots = calloc(1 << BITS, sizeof *slots), found = 0;
    if (!slots) return NO_MEMORY;
    for (i64 i = 0; i < n; i++, blocks += BLOCK) {
        u64 words[BLOCK / 8], hash = 0;
        memcpy(words, blocks, BLOCK);
        for (int w = 0; w < BLOCK / 8; w++)
            hash = (hash ^ hash >> 29 ^ words[w]) * 0x9E3779B97F4A7C15u;
        u64 at = hash >> (64 - BITS);
        while (slots[at] && memcmp(distinct + (slots[at] - 1) * BLOCK, blocks, BLOCK))
            at = (at + 1) & ((1 << BITS) - 1);
        if (!slots[at]) {
            memcpy(distinct + found * BLOCK, blocks, BLOCK);
            slots[at] = ++found;
        }
        index[i] = (uint16_t)(slots[at] - 1);
    }
    free(slots);
    return found;
}

/* Searches run side by side and without branches, so that none waits for another's memory. */
i64 search(const i64 *sorted, i64 size, const i64 *points, i64 n, i64 *out) {
    enum { LANES = 16 };
    memset(out, 0, n * sizeof *out);
    for (i64 low = 0; low < n && size; low += LANES) {
        const i64 high = low + LANES < n ? low + LANES : n;
        for (i64 left = size; left > 1; left -= left / 2)
            for (i64 i = low; i < high; i++)
                out[i] += (left / 2) & -(i64)(sorted[out[i] + left / 2 - 1] <= points[i]);
        for (i64 i = low; i < high; i++) out[i] += sorted[out[i]] <= points[i];
    }
    return 0;
}

i64 splitmix(const u64 *keys, i64 n, u64 start, i64 count, u64 *out) {
    for (i64 i = 0; i < n; i++)
        for (i64 j = 0; j < count; j++) {
            u64 x = keys[i] + (start + j) * 0x9E3779B97F4A7C15u;
            x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9u;
            x = (x ^ x >> 27) * 0x94D049BB133111EBu;
            *out++ = x ^ x >> 31;
        }
    return 0;
}
