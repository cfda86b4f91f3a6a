// Float32 rows times bfloat16 weights, for AVX2 and AVX-512.
//
// With a few rows a product is bound by memory, and with many by arithmetic. FBGEMM pays for both in turn;
// here the weights that come next are fetched during the arithmetic.

#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

namespace {

// One core reads a quarter faster from several streams at once than from one. Streams a power of two apart
// would compete for the same cache sets.
constexpr std::size_t kStreamGapBytes = 17 * 64;
constexpr std::size_t kLineBytes = 64;
constexpr std::size_t kBlockRows = 96;
constexpr std::size_t kReadAheadBytes = 2048;

// A few rows against one panel of outputs. A panel is two vectors wide.
struct Tile {
  const float* inputs;  // [input][row]
  std::size_t input_count;
  const char* weights;
  std::size_t stream_bytes;
  std::uintptr_t ahead;  // Not a pointer, since it runs past the weights' end.
  std::size_t ahead_step;
  float* outputs;
  std::size_t output_stride;
};

// Each output is summed in one order whatever the number of rows, so a batch never changes a result.
template <class Isa, std::size_t Rows>
[[gnu::always_inline]] inline void multiply_tile(Tile tile) {
  using Floats = typename Isa::Floats;
  using Words = typename Isa::Words;
  constexpr std::size_t kLineInputs = kLineBytes / sizeof(Words);
  Floats sums[Rows][2] = {};
  for (std::size_t done = 0; done < tile.input_count; done += Isa::kStreams * kLineInputs) {
#pragma GCC unroll 1  // Unrolled, tall tiles spill their accumulators.
    for (std::size_t stream = 0; stream < Isa::kStreams; ++stream) {
      __builtin_prefetch(reinterpret_cast<const void*>(tile.ahead + stream * tile.stream_bytes));
#pragma GCC unroll 2
      for (std::size_t input = 0; input < kLineInputs; ++input) {
        Words pairs;
        std::memcpy(&pairs, tile.weights + stream * tile.stream_bytes + input * sizeof pairs, sizeof pairs);
        const auto low = reinterpret_cast<Floats>(pairs << 16);
        const auto high = reinterpret_cast<Floats>(pairs & 0xffff0000u);
#pragma GCC unroll 16
        for (std::size_t row = 0; row < Rows; ++row) {
          const float value = *tile.inputs++;
          sums[row][0] += value * low;
          sums[row][1] += value * high;
        }
      }
    }
    tile.weights += kLineBytes;
    tile.ahead += tile.ahead_step;
  }
#pragma GCC unroll 16
  for (std::size_t row = 0; row < Rows; ++row) {
    const Floats low = sums[row][0], high = sums[row][1];
    float* const outputs = tile.outputs + row * tile.output_stride;
    std::memcpy(outputs, &low, sizeof low);
    std::memcpy(outputs + sizeof low / sizeof(float), &high, sizeof high);
  }
}

// In both, two accumulators a row leave four registers.
struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Words = std::uint32_t __attribute__((vector_size(32)));
  static constexpr std::size_t kTileRows = 6;
  static constexpr std::size_t kStreams = 4;

  template <std::size_t Rows>
  [[gnu::target("avx2,fma")]] static void multiply(Tile tile) {
    multiply_tile<Avx2, Rows>(tile);
  }
};

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Words = std::uint32_t __attribute__((vector_size(64)));
  static constexpr std::size_t kTileRows = 14;
  static constexpr std::size_t kStreams = 8;

  template <std::size_t Rows>
  [[gnu::target("avx512f")]] static void multiply(Tile tile) {
    multiply_tile<Avx512, Rows>(tile);
  }
};

template <class Isa, std::size_t... Index>
constexpr auto kernels_by_height(std::index_sequence<Index...>) {
  return std::array{&Isa::template multiply<Index + 1>...};
}

template <class Isa>
void multiply_block(const float* rows, std::size_t row_count, const char* weights, std::size_t inputs,
                    std::size_t outputs, float* product, int threads) {
  static constexpr auto kKernels = kernels_by_height<Isa>(std::make_index_sequence<Isa::kTileRows>());
  constexpr std::size_t kPanelOutputs = 2 * sizeof(typename Isa::Floats) / sizeof(float);
  const std::size_t tiles = (row_count + Isa::kTileRows - 1) / Isa::kTileRows;
  std::size_t starts[kBlockRows + 1];
  for (std::size_t tile = 0; tile <= tiles; ++tile) starts[tile] = tile * row_count / tiles;

  thread_local std::vector<float> buffer;
  buffer.resize(std::max(buffer.size(), row_count * inputs));
  float* const interleaved = buffer.data();
  for (std::size_t tile = 0; tile < tiles; ++tile) {
    const std::size_t first = starts[tile] * inputs, height = starts[tile + 1] - starts[tile];
    for (std::size_t row = 0; row < height; ++row) {
      for (std::size_t input = 0; input < inputs; ++input) {
        interleaved[first + input * height + row] = rows[first + row * inputs + input];
      }
    }
  }

  const std::size_t panels = outputs / kPanelOutputs;
  const std::size_t panel_bytes = inputs * sizeof(typename Isa::Words) / Isa::kStreams;  // in each stream
  const std::size_t stream_bytes = panels * panel_bytes + kStreamGapBytes;
  // Several tiles read one panel, and each fetches its share of the next.
  const std::size_t ahead_step = (kLineBytes + tiles - 1) / tiles, share = panel_bytes / tiles;
#pragma omp parallel for schedule(static) num_threads(threads) if (threads > 1)
  for (std::size_t panel = 0; panel < panels; ++panel) {
    const char* const own = weights + panel * panel_bytes;
    const auto ahead = reinterpret_cast<std::uintptr_t>(own) + (tiles > 1 ? panel_bytes : kReadAheadBytes);
    for (std::size_t tile = 0; tile < tiles; ++tile) {
      const std::size_t first = starts[tile];
      kKernels[starts[tile + 1] - first - 1]({interleaved + first * inputs, inputs, own, stream_bytes,
                                              ahead + tile * share, ahead_step,
                                              product + first * outputs + panel * kPanelOutputs, outputs});
    }
  }
}

void multiply(int lanes, std::uintptr_t rows, std::size_t row_count, std::uintptr_t weights, std::size_t inputs,
              std::size_t outputs, std::uintptr_t product, int threads) {
  const auto block = lanes == 16 ? multiply_block<Avx512> : multiply_block<Avx2>;
  for (std::size_t first = 0; first < row_count; first += kBlockRows) {
    block(reinterpret_cast<const float*>(rows) + first * inputs, std::min(kBlockRows, row_count - first),
          reinterpret_cast<const char*>(weights), inputs, outputs,
          reinterpret_cast<float*>(product) + first * outputs, threads);
  }
}

}  // namespace

PYBIND11_MODULE(_matmul, module) {
  module.def("multiply", &multiply, pybind11::call_guard<pybind11::gil_scoped_release>());
}
