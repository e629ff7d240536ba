#include "gemm.h"

#include "tiles.h"

namespace {

// A task unpacks a panel of `b`'s columns, a block of the depth at a time, into the second-level
// cache. Strips of `a`'s rows then pass over it.
constexpr Size kPanel = 96, kNarrowPanel = 48, kInt8Depth = 1536, kFloatDepth = 512;
constexpr Size kStrip = kFloatRows == 6 ? 24 : 16;
constexpr Size kAhead = 8;  // Rows that are fetched early, since a long stride is not foreseen.
static_assert(kStrip % kLanes == 0 && kStrip % kFloatRows == 0 && kLanes % kInt8Rows == 0);

struct Span {
  Size start, count;
};

void prefetch(const float* matrix, Size stride, Span rows, Span columns) {
  for (Size r = 0; r < rows.count; ++r)
    for (Size c = 0; c < columns.count; c += 16)
      __builtin_prefetch(matrix + (rows.start + r) * stride + columns.start + c);
}

// The spare vectors keep a panel's lines from falling into the same sets of the cache.
constexpr Size line_for(Size depth) { return round_up(depth, kGroup) + 4; }

// Each vector of columns becomes one line.
Lines unpack(const Matrix& b, Span depth, Span columns, float alpha, Floats* to) {
  const Size line = line_for(depth.count), vectors = ceil_div(columns.count, kLanes);
  if (b.has_float_rows()) {  // Copied a row at a time, which reads memory in order.
    const float* from = b.values() + depth.start * b.row_step() + columns.start;
    const Size step = b.row_step();
    for (Size k = 0; k < depth.count; ++k) {
      if (k + kAhead < depth.count) prefetch(from, step, {k + kAhead, 1}, {0, columns.count});
      for (Size v = 0; v < vectors; ++v)
        to[v * line + k] = load(from + k * step + v * kLanes, columns.count - v * kLanes);
    }
  } else {
    for (Size k = 0; k < depth.count; k += kGroup)
      for (Size v = 0; v < vectors; ++v)
        b.read(depth.start + k, columns.start + v * kLanes, to + v * line + k);
  }
  for (Size v = 0; alpha != 1 && v < vectors; ++v)
    for (Size k = 0; k < depth.count; ++k) to[v * line + k] *= alpha;
  return {reinterpret_cast<const float*>(to), line * kLanes, kLanes};
}

void unpack(const Matrix& b, Span depth, Span columns, float alpha, WeightGroup* to) {
  const Size groups = ceil_div(depth.count, kGroup), vectors = ceil_div(columns.count, kLanes);
  for (Size group = 0; group < groups; ++group) {
    for (Size v = 0; v < vectors; ++v) {
      WeightGroup& weights = to[v * groups + group];
      b.read(depth.start + group * kGroup, columns.start + v * kLanes, weights);
      weights.scale *= alpha;
    }
  }
}

Lines in_place(const Matrix& a, Size row, Size k) {
  return {a.values() + row * a.row_step() + k * a.column_step(), a.row_step(), a.column_step()};
}

// A transposed operand is copied, since its long strides would crowd a few of the cache's sets.
Lines strip_of(const Matrix& a, Span rows, Span depth, float* copy) {
  const Lines lines = in_place(a, rows.start, depth.start);
  if (lines.along <= kPanel) return lines;
  for (Size k = 0; k < depth.count; ++k) {
    if (k + 2 * kAhead < depth.count)
      prefetch(lines.data, lines.along, {k + 2 * kAhead, 1}, {0, rows.count});
    for (Size r = 0; r < rows.count; r += kLanes)
      store(copy + k * kStrip + r, load(lines.data + k * lines.along + r, rows.count - r));
  }
  return {copy, 1, kStrip};
}

void write(const float* tile, const float* bias, const float* addend, float* y, Size stride,
           Span rows, Span columns) {
  for (Size r = 0; r < rows.count; ++r) {
    const Size first = (rows.start + r) * stride + columns.start;
    for (Size c = 0; c < columns.count; c += kLanes) {
      const Size left = columns.count - c;
      Floats sum = load(tile + r * kPanel + c);
      if (bias) sum += load(bias + columns.start + c, left);
      if (addend) sum += load(addend + first + c, left);
      store(y + first + c, sum, left);
    }
  }
}

struct Workspace {
  union {
    WeightGroup groups[kPanel / kLanes * kInt8Depth / kGroup];
    Floats floats[kPanel / kLanes * line_for(kFloatDepth)];
  };
  float strip[kStrip * kFloatDepth];
  float tile[kStrip * kPanel];
};

void multiply_part(const Gemm& gemm, Span rows, Span columns, Workspace& own, Floats* up_panel) {
  const Size whole = gemm.a.columns(), rank = gemm.up.rows(), stride = gemm.b.columns();
  const Size vectors = ceil_div(columns.count, kLanes), all_groups = ceil_div(whole, kGroup);
  const Size blocks = max<Size>(1, ceil_div(whole, gemm.rounded ? kInt8Depth : kFloatDepth));
  const Size block_depth = ceil_div(all_groups, blocks) * kGroup;
  const Lines up = unpack(gemm.up, {0, rank}, columns, 1, up_panel);
  for (Size block = 0; block < blocks; ++block) {
    const Span depth = {block * block_depth, min(block_depth, whole - block * block_depth)};
    const bool is_first = block == 0;
    const float* addend = is_first ? gemm.addend : gemm.y;
    Lines b{};
    if (gemm.rounded) {
      unpack(gemm.b, depth, columns, gemm.alpha, own.groups);
    } else {
      b = unpack(gemm.b, depth, columns, gemm.alpha, own.floats);
    }
    for (Size done = 0; done < rows.count; done += kStrip) {
      const Span strip = {rows.start + done, min(kStrip, rows.count - done)};
      const Result tile = {own.tile, kPanel, false};
      prefetch(gemm.y, stride, strip, columns);
      if (addend && addend != gemm.y) prefetch(addend, stride, strip, columns);
      if (gemm.rounded) {
        multiply_int8(gemm.rounded + strip.start / kLanes * all_groups + depth.start / kGroup,
                      all_groups, strip.count, own.groups, vectors, ceil_div(depth.count, kGroup),
                      tile);
      } else {
        const Lines a = strip_of(gemm.a, strip, depth, own.strip);
        multiply_floats(a, strip.count, b, vectors, depth.count, tile);
      }
      if (is_first && rank) {
        const Lines low = in_place(gemm.low, strip.start, 0);
        multiply_floats(low, strip.count, up, vectors, rank, {own.tile, kPanel, true});
      }
      write(own.tile, is_first ? gemm.bias : nullptr, addend, gemm.y, stride, strip, columns);
    }
  }
}

}  // namespace

Size groups_for(Size rows, Size columns) {
  return ceil_div(rows, kLanes) * ceil_div(columns, kGroup);
}

void round_rows(const Call& call, const Matrix& a, ActivationGroup* rounded) {
  const Matrix by_lanes = a.transposed();
  const Size groups = ceil_div(a.columns(), kGroup);
  call.parallel(ceil_div(a.rows(), kStrip), [&](Size strip, Size /*thread*/) {
    const Size end = min(a.rows(), (strip + 1) * kStrip);
    for (Size group = 0; group < groups; ++group) {
      for (Size row = strip * kStrip; row < end; row += kLanes) {
        Floats piece[kGroup];
        by_lanes.read(group * kGroup, row, piece);
        round_activations(piece, rounded[row / kLanes * groups + group]);
      }
    }
  });
}

void copy_rows(const Call& call, const Matrix& a, float* rows) {
  const Size height = a.rows(), width = a.columns();
  call.parallel(ceil_div(height, kGroup), [&](Size task, Size /*thread*/) {
    for (Size column = 0; column < width; column += kLanes) {
      Floats piece[kGroup];
      a.read(task * kGroup, column, piece);
      for (Size row = task * kGroup; row < min(height, (task + 1) * kGroup); ++row)
        store(rows + row * width + column, piece[row % kGroup], width - column);
    }
  });
}

Error run(const Call& call, const Gemm& gemm) {
  const Size rows = gemm.a.rows(), columns = gemm.b.columns(), threads = call.threads();
  if (rows == 0 || columns == 0) return nullptr;
  const Size up_size = kPanel / kLanes * line_for(gemm.up.rows());
  const Scratch<Workspace> spaces(call, threads);
  const Scratch<Floats> up_panels(call, threads * up_size);
  REQUIRE(spaces.data && up_panels.data, kNoMemory);
  // Rows are divided only when panels are too few, since each part unpacks its panel again.
  const Size panel = columns >= 4 * threads * kPanel ? kPanel : kNarrowPanel;
  const Size panels = ceil_div(columns, panel);
  const Size part_rows = round_up(ceil_div(rows, ceil_div(2 * threads, panels)), kStrip);
  call.parallel(panels * ceil_div(rows, part_rows), [&](Size task, Size thread) {
    const Size row = task / panels * part_rows, column = task % panels * panel;
    multiply_part(gemm, {row, min(part_rows, rows - row)}, {column, min(panel, columns - column)},
                  spaces.data[thread], up_panels.data + thread * up_size);
  });
  return nullptr;
}
