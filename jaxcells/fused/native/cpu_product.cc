#include "cpu_product.h"

#include "simd.h"

namespace cpu {
namespace {

using simd::Floats;
using simd::LANES;

// A tile of the result stays in registers, and takes three quarters of them.
constexpr int VECTORS_OF_PANEL = LINE / LANES, SUMS = simd::REGISTERS * 3 / 4;
constexpr int TILE_ROWS = min(6, SUMS / VECTORS_OF_PANEL);
constexpr int widest(int rows) { return min(4, SUMS / VECTORS_OF_PANEL / rows); }

// So many terms are added at once. With more, a tile's panels leave the first cache before all
// rows have passed them; with fewer, the tile is loaded and stored too often.
constexpr int64_t DEPTH_BLOCK = widest(TILE_ROWS) == 1 ? 256 : 96;
// So many rows on the left stay in the second cache while all panels pass.
constexpr int64_t ROW_BLOCK = 96;
// Wide weights come from the last cache, and this far ahead they arrive in time.
constexpr int64_t AHEAD = 32 * LINE;
alignas(64) constexpr float ZEROS[4 * LINE] = {};

template <int ROWS, int PANELS>
void multiply_tile(const Product& tile) {
  constexpr int VECTORS = PANELS * VECTORS_OF_PANEL;
  const int64_t stride = tile.left.stride, step = tile.left_step, pitch = tile.right.pitch * LINE;
  const float *left = tile.left.data, *right = tile.right.data;
  Floats sums[ROWS][VECTORS] = {};
  _Pragma("GCC unroll 2")
  for (const float* end = right + tile.right.depth * LINE; right < end; right += LINE) {
    const auto entries = [&](int j) {
      return simd::load(right + j / VECTORS_OF_PANEL * pitch + j % VECTORS_OF_PANEL * LANES);
    };
    // The shorter side is held in registers.
    if constexpr (ROWS < VECTORS) {
      JC_UNROLL for (int j = 0; j < VECTORS; ++j) {
        JC_UNROLL for (int i = 0; i < ROWS; ++i) sums[i][j] += left[i * stride] * entries(j);
      }
    } else {
      JC_UNROLL for (int i = 0; i < ROWS; ++i) {
        JC_UNROLL for (int j = 0; j < VECTORS; ++j) sums[i][j] += left[i * stride] * entries(j);
      }
    }
    __builtin_prefetch(right + AHEAD);
    left += step;
  }
  const Rows<const float> start = tile.start;
  const Rows<float> out = tile.out;
  JC_UNROLL for (int i = 0; i < ROWS; ++i) {
    JC_UNROLL for (int j = 0; j < VECTORS; ++j) {
      simd::store(out[i] + j * LANES, simd::load(start[i] + j * LANES) + sums[i][j]);
    }
  }
}

using Tile = void (*)(const Product&);

// For 1, 2 or 4 panels.
template <int ROWS = TILE_ROWS>
JC_INLINE Tile tile_for(int64_t rows, int64_t panels) {
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return tile_for<ROWS - 1>(rows, panels);
  }
  if constexpr (widest(ROWS) >= 4) {
    if (panels == 4) return multiply_tile<ROWS, 4>;
  }
  if constexpr (widest(ROWS) >= 2) {
    if (panels == 2) return multiply_tile<ROWS, 2>;
  }
  return multiply_tile<ROWS, 1>;
}

void multiply_block(const Product& whole, Range rows, Range terms, Prefetch& meanwhile) {
  // The tiles share the rows evenly, because a low tile is slow.
  const int64_t tiles = ceil_div(rows.count, TILE_ROWS), height = ceil_div(rows.count, tiles);
  const int64_t high_tiles = rows.count - tiles * (height - 1);
  const Rows<const float> start = terms.first ? whole.out : whole.start;
  Product tile = whole;
  tile.right.depth = terms.count;
  int64_t panels = 4;
  for (int64_t column = 0; column < whole.right.columns; column += panels * LINE) {
    while (panels > widest(height) || column + panels * LINE > whole.right.columns) panels /= 2;
    tile.right.data = whole.right.data + column * whole.right.pitch + terms.first * LINE;
    for (int64_t index = 0, row = rows.first; index < tiles; ++index, row += tile.rows) {
      tile.rows = height - (index >= high_tiles);
      tile.out = whole.out.from(row, column);
      tile.start = start ? start.from(row, column) : Rows<const float>{ZEROS, 0};
      tile.left = whole.left.from(row, terms.first * whole.left_step);
      tile_for(tile.rows, panels)(tile);
      meanwhile.take_turn();
    }
  }
}

}  // namespace

void multiply(const Product& product, Prefetch meanwhile) {
  const int64_t rows = product.rows, depth = product.right.depth;
  const int64_t row_blocks = ceil_div(rows, ROW_BLOCK), depth_blocks = ceil_div(depth, DEPTH_BLOCK);
  const int64_t width = widest(min(rows, TILE_ROWS)) * LINE;
  meanwhile.spread_over(ceil_div(rows, TILE_ROWS) * depth_blocks *
                        ceil_div(product.right.columns, width));
  for (int64_t i = 0; i < row_blocks; ++i) {
    for (int64_t k = 0; k < depth_blocks; ++k) {
      multiply_block(product, Range::part(i, row_blocks, rows), Range::part(k, depth_blocks, depth),
                     meanwhile);
    }
  }
}

}  // namespace cpu
