// Attention: causal over unpadded tokens, or dense over padded rows. A task is one query head of
// one row.
//
// It takes a few queries at a time against all the keys that they see, so only those scores exist.
// The backward pass computes them again.
#include "operators.h"
#include "rows.h"
#include "tiles.h"

namespace {

enum Input : uint8_t { kQ, kK, kV, kSlots, kOwners, kCosines, kSines, kSinks, kDy };
enum DenseInput : uint8_t { kBias = 3, kDenseDy };

constexpr Size kQueries = 24;

// One of q, k and v, or of their gradients, for each token and head.
template <class T>
struct Heads {
  T* data = nullptr;
  Size stride = 0, width = 0;
  T* at(Size token, Size head) const { return data + token * stride + head * width; }
};

struct Problem : Rows {
  Heads<const float> q, k, v;
  Size heads = 0, key_heads = 0, width = 0, padded = 0, window = 0;
  float scale = 1;
  bool causal = true;
  const float* bias = nullptr;
  Size bias_steps[4] = {};       // For rows, heads, queries and keys. Zero where it is broadcast.
  const float* sinks = nullptr;  // For each head, a logit that only adds to the denominator.
  const float *cosines = nullptr, *sines = nullptr;
  Size pairs = 0;
  bool interleaved = false;

  Size key_head(Size head) const { return head / (heads / key_heads); }
  void rotate(const float* from, Size position, float direction, float* to) const;
};

// A direction of -1 undoes the rotation, which is also its gradient.
void Problem::rotate(const float* __restrict from, Size position, float direction,
                     float* __restrict to) const {
  const Size count = pairs;
  for (Size i = 2 * count; i < width; ++i) to[i] = from[i];
  if (count == 0) return;
  const float *cosine = cosines + position * count, *sine = sines + position * count;
  const auto turn = [&](Size i, Size a, Size b) {
    to[a] = from[a] * cosine[i] - from[b] * (direction * sine[i]);
    to[b] = from[b] * cosine[i] + from[a] * (direction * sine[i]);
  };
  if (interleaved) {
    for (Size i = 0; i < count; ++i) turn(i, 2 * i, 2 * i + 1);
  } else {
    for (Size i = 0; i < count; ++i) turn(i, i, i + count);
  }
}

Error read_heads(const Call& call, Problem& p) {
  const Tensor q = call.input(kQ), k = call.input(kK), v = call.input(kV);
  p.heads = call.integer("num_heads");
  p.key_heads = call.integer("kv_num_heads");
  REQUIRE(p.key_heads > 0 && p.heads > 0 && p.heads <= kLongestAxis && p.heads % p.key_heads == 0,
          "num_heads must be a multiple of kv_num_heads");
  const Size in_q = k.given ? p.heads : p.heads + 2 * p.key_heads;
  REQUIRE(q.is<float>() && q.rank == 3 && q.shape[0] == 1 && q.width() > 0 &&
              q.width() <= kLongestAxis && q.width() % in_q == 0,
          "q must be float32, of shape [1, tokens, heads * width]");
  p.width = q.width() / in_q;
  p.padded = round_up(p.width, kLanes);
  p.q = p.k = p.v = {q.as<float>(), q.width(), p.width};
  if (k.given || v.given) {
    REQUIRE(k.is_like(q.with_width(p.key_heads * p.width)) && v.is_like(k),
            "k and v must be like q, with kv_num_heads heads");
    p.k = {k.as<float>(), k.width(), p.width};
    p.v = {v.as<float>(), v.width(), p.width};
  } else if (q.size()) {
    p.k.data = p.q.at(0, p.heads);
    p.v.data = p.k.at(0, p.key_heads);
  }
  p.scale = call.real("scale", 1);
  p.window = max<Size>(call.integer("window"), 0);
  return nullptr;
}

Error read_rotation(const Call& call, Problem& p) {
  const Tensor cosines = call.input(kCosines), sines = call.input(kSines);
  if (!cosines.given && !sines.given) return nullptr;
  REQUIRE(cosines.is<float>() && cosines.rank == 2 && sines.is_like(cosines) &&
              2 * cosines.width() <= p.width,
          "the rotary tables must be float32 matrices, at most half as wide as a head");
  REQUIRE(cosines.rows() >= p.longest, "a row is longer than the rotary tables");
  p.cosines = cosines.as<float>();
  p.sines = sines.as<float>();
  p.pairs = cosines.width();
  p.interleaved = call.integer("interleaved");
  return nullptr;
}

Error read(const Call& call, Row* rows, Problem& p) {
  REQUIRE(rows, kNoMemory);
  p.rows = rows;
  TRY(read_heads(call, p));
  TRY(p.read_maps(call.input(kSlots), call.input(kOwners), call.input(kQ).rows()));
  const Tensor sinks = call.input(kSinks);
  REQUIRE(!sinks.given || sinks.holds<float>(p.heads),
          "the sinks must be float32, with one for each head");
  p.sinks = sinks.as<float>();
  return read_rotation(call, p);
}

// `rows` has room for each row of q.
Error read_dense(const Call& call, Row* rows, Problem& p) {
  const Tensor q = call.input(kQ), k = call.input(kK), v = call.input(kV), bias = call.input(kBias);
  REQUIRE(q.is<float>() && q.rank == 4, "q must be float32, of shape [rows, length, heads, width]");
  REQUIRE(k.is_like(q) && v.is_like(q), "k and v must be like q");
  REQUIRE(rows, kNoMemory);
  const Size length = q.shape[1];
  p.causal = false;
  p.scale = call.real("scale", 1);
  p.heads = p.key_heads = q.shape[2];
  p.width = q.width();
  p.padded = round_up(p.width, kLanes);
  p.q = p.k = p.v = {q.as<float>(), p.heads * p.width, p.width};
  p.k.data = k.as<float>();
  p.v.data = v.as<float>();
  p.rows = rows;
  if (q.size() == 0) return nullptr;
  p.lay_out(q.shape[0], length);
  if (!bias.given) return nullptr;
  REQUIRE(bias.is<float>() && bias.rank == 4, "the bias must be float32, with four axes");
  const Size scores[] = {q.shape[0], p.heads, length, length};
  for (Size axis = 3, step = 1; axis >= 0; step *= bias.shape[axis--]) {
    REQUIRE(bias.shape[axis] == 1 || bias.shape[axis] == scores[axis],
            "the bias does not broadcast to the scores");
    p.bias_steps[axis] = bias.shape[axis] == 1 ? 0 : step;
  }
  p.bias = bias.as<float>();
  return nullptr;
}

// One task's operands, in a thread's own memory. A head's vectors are padded with zeros.
class Task {
 public:
  static Size floats(const Problem& p) {
    return 4 * span(p) * p.padded + 2 * kQueries * span(p) + 3 * kQueries * p.padded;
  }

  Task(const Problem& p, Size index, float* memory)
      : p_(p), row_(p.rows[index / p.heads]), head_(index % p.heads), span_(span(p)) {
    const auto take = [&](Size count) { return (memory += count) - count; };
    keys_ = take(span_ * p.padded);
    values_ = take(span_ * p.padded);
    keys_by_lane_ = take(span_ * p.padded);
    values_by_lane_ = take(span_ * p.padded);
    scores_ = take(kQueries * span_);
    dscores_ = take(kQueries * span_);
    queries_ = take(kQueries * p.padded);
    dys_ = take(kQueries * p.padded);
    results_ = take(kQueries * p.padded);
    const Size whole = round_up(row_.length, kLanes), shared = p.key_head(head_);
    memset(keys_, 0, sizeof(float) * whole * p.padded);
    memset(values_, 0, sizeof(float) * whole * p.padded);
    memset(queries_, 0, sizeof(float) * 2 * kQueries * p.padded);
    for (Size i = 0; i < row_.length; ++i) {
      p.rotate(p.k.at(row_.token(i), shared), i, 1, keys_ + i * p.padded);
      memcpy(values_ + i * p.padded, p.v.at(row_.token(i), shared), sizeof(float) * p.width);
    }
    transpose(keys_, keys_by_lane_);
  }

  void forward(Heads<float> y) {
    for (Size first = row_.first_query; first < row_.length; first += kQueries) {
      find_probabilities(first);
      mix(scores_, values_);
      for (Size i = 0; i < count_; ++i)
        memcpy(y.at(row_.token(first + i), head_), results_ + i * p_.padded,
               sizeof(float) * p_.width);
    }
  }

  // `dk` and `dv` are this task's own, with a vector for each place in the row.
  void backward(Heads<const float> dy, Heads<float> dq, float* dk, float* dv) {
    transpose(values_, values_by_lane_);
    for (Size first = row_.first_query; first < row_.length; first += kQueries) {
      find_probabilities(first);
      for (Size i = 0; i < count_; ++i)
        memcpy(dys_ + i * p_.padded, dy.at(row_.token(first + i), head_), sizeof(float) * p_.width);
      compare(dys_, values_by_lane_, dscores_);
      for (Size i = 0; i < count_; ++i) through_softmax(scores_ + i * span_, dscores_ + i * span_);
      credit(scores_, dys_, dv);
      credit(dscores_, queries_, dk);
      mix(dscores_, keys_);
      scale_by(results_, count_ * p_.padded, p_.scale);
      for (Size i = 0; i < count_; ++i)
        p_.rotate(results_ + i * p_.padded, first + i, -1, dq.at(row_.token(first + i), head_));
    }
  }

 private:
  // An odd number of cache lines, so that a column of scores spreads over the cache's sets.
  static Size span(const Problem& p) { return round_up(p.longest, 32) + 16; }

  void transpose(const float* from, float* to) const {
    for (Size i = 0; i < row_.length; i += kLanes)
      for (Size d = 0; d < p_.padded; d += 4)
        load_transposed(from + i * p_.padded + d, 4 * p_.padded,
                        reinterpret_cast<Floats*>(to + i * p_.padded + d * kLanes));
  }

  // Each query's dot product with each key in sight.
  void compare(const float* left, const float* by_lane, float* to) const {
    multiply_floats({left, p_.padded, 1}, count_,
                    {by_lane + start_ * p_.padded, kLanes * p_.padded, kLanes},
                    ceil_div(seen_, kLanes), p_.width, {to, span_, false});
  }

  // Each query's weighted sum of the vectors in sight.
  void mix(const float* weights, const float* vectors) const {
    multiply_floats({weights, span_, 1}, count_, {vectors + start_ * p_.padded, kLanes, p_.padded},
                    p_.padded / kLanes, seen_, {results_, p_.padded, false});
  }

  // Adds to each place in sight its weighted sum of the queries' vectors.
  void credit(const float* weights, const float* vectors, float* to) const {
    multiply_floats({weights, 1, span_}, seen_, {vectors, kLanes, p_.padded}, p_.padded / kLanes,
                    count_, {to + start_ * p_.padded, p_.padded, true});
  }

  Size first_seen(Size query) const { return p_.window ? max<Size>(0, query + 1 - p_.window) : 0; }

  void add_bias(Size query, float* __restrict scores) const {
    const Size* steps = p_.bias_steps;
    const float* bias =
        p_.bias + (&row_ - p_.rows) * steps[0] + head_ * steps[1] + query * steps[2];
    if (steps[3]) {
      for (Size j = 0; j < seen_; ++j) scores[j] += bias[j];
    } else {
      for (Size j = 0; j < seen_; ++j) scores[j] += *bias;
    }
  }

  void find_probabilities(Size first) {
    count_ = min(kQueries, row_.length - first);
    start_ = first_seen(first) / kLanes * kLanes;
    seen_ = p_.causal ? first + count_ - start_ : row_.length;
    for (Size i = 0; i < count_; ++i)
      p_.rotate(p_.q.at(row_.token(first + i), head_), first + i, 1, queries_ + i * p_.padded);
    scale_by(queries_, count_ * p_.padded, p_.scale);
    compare(queries_, keys_by_lane_, scores_);
    const Size whole = round_up(seen_, kLanes);
    for (Size i = 0; i < count_; ++i) {
      float* scores = scores_ + i * span_;
      for (Size j = 0; j < first_seen(first + i) - start_; ++j) scores[j] = -kInfinity;
      for (Size j = p_.causal ? first + i + 1 - start_ : seen_; j < whole; ++j)
        scores[j] = -kInfinity;
      if (p_.bias) add_bias(first + i, scores);
      const float sink = p_.sinks ? p_.sinks[head_] : -kInfinity;
      const float largest = max(largest_of(scores, whole), sink);
      const float drained = p_.sinks ? exponential(splat(sink - largest))[0] : 0;
      scale_by(scores, whole, 1 / (exponentiate(scores, whole, largest) + drained));
    }
  }

  void through_softmax(const float* probabilities, float* gradients) const {
    Floats sum{};
    for (Size j = 0; j < seen_; j += kLanes)
      sum = multiply_add(load(probabilities + j), load(gradients + j), sum);
    const float expected = sum_of(sum);
    for (Size j = 0; j < seen_; j += kLanes)
      store(gradients + j, load(probabilities + j) * (load(gradients + j) - expected));
  }

  const Problem& p_;
  const Row& row_;
  const Size head_, span_;
  Size count_ = 0, start_ = 0, seen_ = 0;  // The queries at hand, and the keys that they see.
  float *keys_, *values_, *keys_by_lane_, *values_by_lane_;
  float *scores_, *dscores_, *queries_, *dys_, *results_;
};

// Runs `work(task, index)` for each query head of each row.
template <class Work>
Error for_each_task(const Call& call, const Problem& p, const Work& work) {
  const Size tasks = p.row_count * p.heads, each = Task::floats(p);
  const Scratch<float> memory(call, min(tasks, call.threads()) * each);
  REQUIRE(memory.data, kNoMemory);
  call.parallel(tasks, [&](Size index, Size thread) {
    Task task(p, index, memory.data + thread * each);
    work(task, index);
  });
  return nullptr;
}

// Each task's gradients of keys and of values. Heads and rows that share a key add theirs in order.
class Partials {
 public:
  Partials(const Call& call, const Problem& p)
      : p_(p), memory_(call, 2 * p.heads * (p.places + p.row_count * kLanes) * p.padded) {}

  bool exist() const { return memory_.data; }
  Size floats(Size row) const { return (p_.rows[row].length + kLanes) * p_.padded; }
  float* of(Size row, Size head, bool of_keys) const {
    const Size before = (p_.rows[row].before + row * kLanes) * p_.padded;
    return memory_.data + 2 * p_.heads * before + (2 * head + of_keys) * floats(row);
  }

  void add_up(Size shared, bool of_keys, Size tokens, Heads<float> to) const {
    const Size group = p_.heads / p_.key_heads;
    for (Size t = 0; t < tokens; ++t) memset(to.at(t, shared), 0, sizeof(float) * p_.width);
    for (Size row = 0; row < p_.row_count; ++row) {
      float* sum = of(row, shared * group, of_keys);
      for (Size head = 1; head < group; ++head)
        add_to(of(row, shared * group + head, of_keys), floats(row), sum);
      float* spare = sum + p_.rows[row].length * p_.padded;
      for (Size i = 0; i < p_.rows[row].length; ++i) {
        const float* own = sum + i * p_.padded;
        if (of_keys) p_.rotate(own, i, -1, spare);
        add_to(of_keys ? spare : own, p_.width, to.at(p_.rows[row].token(i), shared));
      }
    }
  }

 private:
  const Problem& p_;
  Scratch<float> memory_;
};

Error gradients(const Call& call, const Problem& p, Size tokens, Heads<const float> dy,
                Heads<float> dq, Heads<float> dk, Heads<float> dv) {
  const Partials partials(call, p);
  REQUIRE(partials.exist(), kNoMemory);
  TRY(for_each_task(call, p, [&](Task& task, Size index) {
    const Size row = index / p.heads, head = index % p.heads;
    memset(partials.of(row, head, false), 0, sizeof(float) * 2 * partials.floats(row));
    task.backward(dy, dq, partials.of(row, head, true), partials.of(row, head, false));
  }));
  call.parallel(2 * p.key_heads, [&](Size task, Size /*thread*/) {
    const bool of_keys = task % 2;
    partials.add_up(task / 2, of_keys, tokens, of_keys ? dk : dv);
  });
  return nullptr;
}

}  // namespace

Error attention(const Call& call) {
  const Tensor q = call.input(kQ);
  const Scratch<Row> rows(call, q.rows());
  Problem p;
  TRY(read(call, rows.data, p));
  Heads<float> y = {nullptr, p.heads * p.width, p.width};
  TRY(call.output(0, q.with_width(y.stride), y.data));
  return for_each_task(call, p, [&](Task& task, Size /*index*/) { task.forward(y); });
}

Error attention_gradient(const Call& call) {
  const Tensor q = call.input(kQ), k = call.input(kK), upstream = call.input(kDy);
  const Scratch<Row> rows(call, q.rows());
  Problem p;
  TRY(read(call, rows.data, p));
  REQUIRE(upstream.is_like(q.with_width(p.heads * p.width)), "dy must be like the output");
  REQUIRE(k.given || !call.wants(1), "there are too many outputs for q alone");
  const Heads<const float> dy = {upstream.as<float>(), upstream.width(), p.width};
  Heads<float> dq = {nullptr, q.width(), p.width};
  Heads<float> dk = {nullptr, p.k.stride, p.width}, dv = dk;
  TRY(call.output(0, q, dq.data));
  if (k.given) {
    TRY(call.output(1, k, dk.data));
    TRY(call.output(2, k, dv.data));
  }
  if (q.size() == 0) return nullptr;
  if (!k.given) {
    dk.data = dq.at(0, p.heads);
    dv.data = dk.at(0, p.key_heads);
  }
  return gradients(call, p, q.rows(), dy, dq, dk, dv);
}

Error dense_attention(const Call& call) {
  const Tensor q = call.input(kQ);
  const Scratch<Row> rows(call, q.size() ? q.shape[0] : 0);
  Problem p;
  TRY(read_dense(call, rows.data, p));
  Heads<float> y = {nullptr, p.q.stride, p.width};
  TRY(call.output(0, q, y.data));
  if (q.size() == 0) return nullptr;
  return for_each_task(call, p, [&](Task& task, Size /*index*/) { task.forward(y); });
}

Error dense_attention_gradient(const Call& call) {
  const Tensor q = call.input(kQ), upstream = call.input(kDenseDy);
  const Scratch<Row> rows(call, q.size() ? q.shape[0] : 0);
  Problem p;
  TRY(read_dense(call, rows.data, p));
  REQUIRE(upstream.is_like(q), "dy must be like the output");
  Heads<float> dq = {nullptr, p.q.stride, p.width}, dk = dq, dv = dq;
  TRY(call.output(0, q, dq.data));
  TRY(call.output(1, q, dk.data));
  TRY(call.output(2, q, dv.data));
  if (q.size() == 0) return nullptr;
  return gradients(call, p, p.places, {upstream.as<float>(), p.q.stride, p.width}, dq, dk, dv);
}
