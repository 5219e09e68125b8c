// Reads the packed weights of any grid in the order of the saved file. dequantize.py defines the macros:
//   BITS, WIDTH, GROUP, BLOCK   a code's bits, and the inputs of a row, of a group and of a block
//   LOWEST or TABLE             the lowest of a run of integer levels, or 16 levels in units of UNIT
//   SCALE, SUB_SCALE, ZERO_POINT, MINIMUM, SUB_MINIMUM   the type of each parameter, or Absent
// A word holds a few codes of one group. Loops go over words, which the compiler vectorises.

#include <stdint.h>
#include <string.h>

#include <type_traits>
#include <vector>

namespace {

constexpr int PLACES = BITS > 4 ? 4 : 8, WORD_BITS = PLACES * BITS;
constexpr int64_t WORDS = WIDTH / PLACES, GROUPS = WIDTH / GROUP, BLOCKS = WIDTH / BLOCK;
constexpr int64_t ROW_BYTES = (int64_t{WIDTH} * BITS + 31) / 32 * 4;

inline float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

struct Absent {};
struct Half { uint16_t bits; };
struct E4M3 { uint8_t bits; };
struct E8M0 { uint8_t bits; };

template <class Stored> float read(const Stored* at, int64_t place) { return at[place]; }
float read(const Absent*, int64_t) { return 1; }
float read(const E8M0* at, int64_t place) { return from_bits(at[place].bits << 23); }
float read(const E4M3* at, int64_t place) { return from_bits((at[place].bits + (120 << 3)) << 20); }
float read(const Half* at, int64_t place) {
    const uint32_t bits = at[place].bits, size = bits & 0x7FFF;
    const float value = size < 0x400 ? int32_t(size) * 0x1p-24f : from_bits((size + (112 << 10)) << 13);
    return bits >> 15 ? -value : value;
}

inline float level_at(uint32_t word, int place) {
    const uint32_t code = word >> (BITS * place) & ((1 << BITS) - 1);
#ifdef TABLE
    // The levels are bytes in four constants, since a look-up in memory would not be vectorised.
    constexpr uint32_t quads[] = {TABLE};
    const uint32_t low = code & 4 ? quads[1] : quads[0], high = code & 4 ? quads[3] : quads[2];
    return (int32_t((code & 8 ? high : low) << (24 - 8 * (code & 3))) >> 24) * float(UNIT);
#else
    return int32_t(code) + LOWEST;
#endif
}

struct Weight {
    const uint8_t* codes;
    const SCALE* scale;
    const ZERO_POINT* zero_point;
    const SUB_SCALE* sub_scale;
    const MINIMUM* minimum;
    const SUB_MINIMUM* sub_minimum;
};

constexpr bool HAS_ZEROS = !std::is_same_v<ZERO_POINT, Absent>, HAS_OFFSETS = !std::is_same_v<MINIMUM, Absent>;

// Fills in, for each word of a row, the product of its block's factor and its group's.
template <class Factor, class SubFactor>
void spread(const Factor* factors, const SubFactor* sub_factors, int64_t row, float* __restrict__ by_word) {
    constexpr int64_t PARTS = BLOCK / GROUP, REPEATS = GROUP / PLACES;
    float by_block[BLOCKS], by_group[GROUPS];
#pragma omp simd
    for (int64_t b = 0; b < BLOCKS; b++) by_block[b] = read(factors, row * BLOCKS + b);
#pragma omp simd
    for (int64_t g = 0; g < GROUPS; g++) by_group[g] = read(sub_factors, row * GROUPS + g);
    for (int64_t b = 0; b < BLOCKS; b++)
        for (int64_t g = 0; g < PARTS; g++) by_group[b * PARTS + g] *= by_block[b];
    for (int64_t g = 0; g < GROUPS; g++)
        for (int64_t w = 0; w < REPEATS; w++) by_word[g * REPEATS + w] = by_group[g];
}

struct Row {
    alignas(64) uint32_t words[WORDS];
    alignas(64) float steps[WORDS], zeros[WORDS], offsets[WORDS];

    float zero(int64_t w) const { return HAS_ZEROS ? zeros[w] : 0; }
    float offset(int64_t w) const { return HAS_OFFSETS ? offsets[w] : 0; }

    void load(const Weight& weight, int64_t row) {
        const uint8_t* bytes = weight.codes + row * ROW_BYTES;
        if (WORD_BITS == 32) memcpy(words, bytes, sizeof words);
        else if (WORD_BITS == 16) for (int64_t w = 0; w < WORDS; w++) words[w] = bytes[2 * w] | bytes[2 * w + 1] << 8;
        else {
            for (int64_t w = 0; w + 1 < WORDS; w++) {
                memcpy(words + w, bytes + w * WORD_BITS / 8, 4);
                words[w] >>= w * WORD_BITS % 8;
            }
            // The last word is read from further back, so that no byte beyond the row is touched.
            memcpy(words + WORDS - 1, bytes + WORDS * WORD_BITS / 8 - 4, 4);
            words[WORDS - 1] >>= 32 - WORD_BITS;
        }
        spread(weight.scale, weight.sub_scale, row, steps);
        if (HAS_ZEROS) spread(static_cast<const Absent*>(nullptr), weight.zero_point, row, zeros);
        if (HAS_OFFSETS) spread(weight.minimum, weight.sub_minimum, row, offsets);
    }
};

// Each thread reads its rows into a buffer of its own, and hands them to `use`.
template <class Use> void for_rows(const Weight& weight, int64_t start, int64_t stop, int threads, Use use) {
#pragma omp parallel num_threads(threads)
    {
        std::vector<Row> own(1);
#pragma omp for
        for (int64_t row = start; row < stop; row++) {
            own[0].load(weight, row);
            use(own[0], row - start);
        }
    }
}

}  // namespace

extern "C" void expand(const Weight* weight, int64_t start, int64_t stop, int threads, float* outputs) {
    for_rows(*weight, start, stop, threads, [=](const Row& row, int64_t at) {
        float* __restrict__ own = outputs + at * WIDTH;
#pragma omp simd
        for (int64_t w = 0; w < WORDS; w++)
#pragma GCC unroll 8
            for (int p = 0; p < PLACES; p++)
                own[w * PLACES + p] = (level_at(row.words[w], p) - row.zero(w)) * row.steps[w] - row.offset(w);
    });
}

extern "C" void multiply(
    const Weight* weight, int64_t rows, int threads, const float* inputs, int64_t tokens, float* outputs) {
    std::vector<float> by_place(tokens * WIDTH), sums(tokens * WORDS);
    for (int64_t t = 0; t < tokens; t++)
        for (int64_t w = 0; w < WORDS; w++)
            for (int p = 0; p < PLACES; p++)
                sums[t * WORDS + w] += by_place[t * WIDTH + p * WORDS + w] = inputs[t * WIDTH + w * PLACES + p];
    for_rows(*weight, 0, rows, threads, [&](const Row& row, int64_t at) {
        for (int64_t t = 0; t < tokens; t++) {
            const float *token = by_place.data() + t * WIDTH, *sum = sums.data() + t * WORDS;
            float total = 0;
#pragma omp simd reduction(+ : total)
            for (int64_t w = 0; w < WORDS; w++) {
                float product = HAS_ZEROS ? -row.zeros[w] * sum[w] : -0.0f;
#pragma GCC unroll 8
                for (int p = 0; p < PLACES; p++) product += level_at(row.words[w], p) * token[p * WORDS + w];
                total += product * row.steps[w] - (HAS_OFFSETS ? row.offsets[w] * sum[w] : 0);
            }
            outputs[t * rows + at] = total;
        }
    });
}
