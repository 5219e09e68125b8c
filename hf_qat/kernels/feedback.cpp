// Rounds a tile of columns with error feedback. feedback.py has the plain reference, and describes the arguments.
// Rows are independent, so each loop over LANES of them is left to the compiler to vectorise.

#include <stdint.h>
#include <string.h>

namespace {

constexpr int64_t LANES = 64, TILE = 128;
constexpr float ROUNDER = 12582912;  // 1.5 * 2^23: a sum with it has no fraction, and ties go to even

struct Lanes {
    alignas(64) float at[LANES];

    // Lanes past the last row get `spare`, as do all if there is no source.
    Lanes(const float* source = nullptr, int64_t place = 0, int64_t count = 0, float spare = 0) {
        if (source && count == LANES) memcpy(at, source + place, sizeof at);
        else for (int64_t i = 0; i < LANES; i++) at[i] = source && i < count ? source[place + i] : spare;
    }
    float& operator[](int64_t i) { return at[i]; }
};

#define EACH_LANE for (int64_t i = 0; i < LANES; i++)

// Two levels are the ends of a run of integers, and more are a table.
inline void round_to_levels(Lanes& values, Lanes& zero, const float* levels, int64_t count) {
    if (count == 2) {
        const float lowest = levels[0], highest = levels[1];
        EACH_LANE {
            const float low = lowest - zero[i], high = highest - zero[i];
            const float raised = values[i] < low ? low : values[i];
            values[i] = ((raised > high ? high : raised) + ROUNDER) - ROUNDER;
        }
        return;
    }
    Lanes nearest(nullptr, 0, 0, levels[0]);
    for (int64_t k = 1; k < count; k++) {
        const float level = levels[k], edge = (levels[k - 1] + level) / 2;
        EACH_LANE nearest[i] = values[i] > edge ? level : nearest[i];
    }
    values = nearest;
}

}  // namespace

extern "C" void round_tile(
    const float* weight, float* latent, float* errors, const float* feedback, const float* costs,
    const int64_t* group_of, int64_t* chosen, const float* steps, const float* offsets, const float* zeros,
    int64_t batch, int64_t groups, int64_t choices, int64_t rows, int64_t width, int64_t start, int64_t stop,
    const float* levels, int64_t level_count) {
    Lanes given[TILE], wanted[TILE], missed[TILE];
    float shares[TILE][TILE];  // transposed, and close together in the cache
    const int64_t columns = stop - start;
    for (int64_t b = 0; b < batch; b++) {
        const int64_t first = b * width + start;
        for (int64_t from = 0; from < columns; from++)
            for (int64_t to = from + 1; to < columns; to++)
                shares[to][from] = feedback[(first + from) * width + start + to];
        for (int64_t row = 0; row < rows; row += LANES) {
            const int64_t count = rows - row < LANES ? rows - row : LANES;
            for (int64_t j = 0; j < columns; j++) given[j] = Lanes(latent, (first + j) * rows + row, count);
            Lanes least;
            for (int64_t choice = 0; choice < choices; choice++) {
                Lanes cost;
                for (int64_t j = 0; j < columns; j++) {
                    const int64_t place = ((b * groups + group_of[first + j]) * choices + choice) * rows + row;
                    Lanes sum = given[j], original(weight, (first + j) * rows + row, count), nearest;
                    Lanes step(steps, place, count, 1), offset(offsets, place, count), zero(zeros, place, count);
                    for (int64_t from = 0; from < j; from++) EACH_LANE sum[i] += shares[j][from] * missed[from][i];
                    EACH_LANE nearest[i] = (sum[i] + offset[i]) / step[i];
                    round_to_levels(nearest, zero, levels, level_count);
                    const float price = costs[first + j];
                    EACH_LANE {
                        const float value = nearest[i] * step[i] - offset[i], gap = value - sum[i];
                        missed[j][i] = original[i] - value;
                        cost[i] += gap * gap * price;
                    }
                    wanted[j] = sum;
                }
                int32_t is_best[LANES];
                EACH_LANE is_best[i] = choice == 0 || cost[i] < least[i];
                EACH_LANE least[i] = is_best[i] ? cost[i] : least[i];
                auto keep = [&](auto* kept, auto value) {
                    for (int64_t i = 0; i < count; i++) kept[i] = is_best[i] ? value(i) : kept[i];
                };
                keep(chosen + (b * groups + group_of[first]) * rows + row, [&](int64_t) { return choice; });
                for (int64_t j = 0; j < columns; j++) {
                    keep(latent + (first + j) * rows + row, [&](int64_t i) { return wanted[j][i]; });
                    keep(errors + (first + j) * rows + row, [&](int64_t i) { return missed[j][i]; });
                }
            }
        }
    }
}
