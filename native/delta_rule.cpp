// The gated delta rule, a chunk of tokens at a time. `ops/delta_rule.py` derives the chunk's form.
//
// A task is one key head, with all its value heads and rows. So the gradients of whatever those
// share are added in a fixed order. The backward pass finds each chunk's first state again.
#include "operators.h"
#include "rows.h"
#include "tiles.h"

namespace {

enum Input : uint8_t { kQ, kK, kV, kDecay, kBeta, kState, kSlots, kOwners, kDy, kDState };

constexpr Size kChunk = 32;

// An operand, or its gradient, for each token.
template <class T>
struct Operands {
  T *q, *k, *v, *decay, *beta, *state;
};

struct Problem : Rows {
  Operands<const float> in{};
  Size key_heads = 0, heads = 0, key_width = 0, value_width = 0;
  Tensor state;  // Its shape, whether or not one is given.
};

Error read(const Call& call, Problem& p) {
  const Tensor q = call.input(kQ), k = call.input(kK), v = call.input(kV);
  const Tensor decay = call.input(kDecay), beta = call.input(kBeta), state = call.input(kState);
  p.key_heads = call.integer("key_heads");
  p.heads = call.integer("value_heads");
  REQUIRE(p.key_heads > 0 && p.heads > 0 && p.heads % p.key_heads == 0,
          "value_heads must be a multiple of key_heads");
  const auto has_heads = [](const Tensor& x, Size heads) {
    return x.width() > 0 && x.width() % heads == 0 && x.width() / heads <= 4096;
  };
  REQUIRE(q.is<float>() && q.rank == 3 && has_heads(q, p.key_heads),
          "q must be float32, of shape [rows, length, heads * width]");
  REQUIRE(k.is_like(q), "k must be like q");
  REQUIRE(v.is_like(q.with_width(v.width())) && has_heads(v, p.heads),
          "v must be like q, with value_heads heads");
  REQUIRE(decay.is_like(q.with_width(p.heads)) && beta.is_like(decay),
          "decay and beta must be like q, with a number for each value head");
  p.key_width = q.width() / p.key_heads;
  p.value_width = v.width() / p.heads;
  p.state = {true, ort::kFloat, nullptr, 4, {q.shape[0], p.heads, p.key_width, p.value_width}};
  REQUIRE(!state.given || state.is_like(p.state),
          "the state must be float32, of shape [rows, value heads, key width, value width]");
  p.in = {q.as<float>(),     k.as<float>(),    v.as<float>(),
          decay.as<float>(), beta.as<float>(), state.as<float>()};
  return p.read(q, call.input(kSlots), call.input(kOwners));
}

// A matrix in a thread's own memory. Its sides are padded with zeros to whole vectors.
struct Block {
  float* data;
  Size height, width;

  Size size() const { return height * width; }
  float* operator[](Size row) const { return data + row * width; }
  void clear() const { memset(data, 0, sizeof(float) * size()); }
  void copy(const Block& from) const { memcpy(data, from.data, sizeof(float) * size()); }
  void scale_rows(const float* factors) const {
    for (Size i = 0; i < height; ++i) scale_by((*this)[i], width, factors[i]);
  }
  void transpose(const Block& from) const {
    for (Size i = 0; i < width; i += kLanes) {
      for (Size j = 0; j < height; j += 4) {
        Floats columns[4];
        load_transposed(from[i] + j, 4 * from.width, columns);
        for (Size c = 0; c < 4; ++c) store((*this)[j + c] + i, columns[c]);
      }
    }
  }
};

void add_scaled(const float* __restrict from, float factor, Size count, float* __restrict to) {
  for (Size i = 0; i < count; i += kLanes)
    store(to + i, multiply_add(load(from + i), splat(factor), load(to + i)));
}

float dot(const float* a, const float* b, Size count) {
  Floats sum{};
  for (Size i = 0; i < count; i += kLanes) sum = multiply_add(load(a + i), load(b + i), sum);
  return sum_of(sum);
}

constexpr bool kAdd = true;

// `a @ b`, and `a.T @ b`.
void product(const Block& a, const Block& b, const Block& to, bool adds = false) {
  multiply_floats({a.data, a.width, 1}, a.height, {b.data, kLanes, b.width}, b.width / kLanes,
                  b.height, {to.data, to.width, adds});
}

void product_of_transposed(const Block& a, const Block& b, const Block& to, bool adds = false) {
  multiply_floats({a.data, 1, a.width}, a.width, {b.data, kLanes, b.width}, b.width / kLanes,
                  b.height, {to.data, to.width, adds});
}

// One value head of one row. A short last chunk is filled with tokens that change nothing.
class Task {
 public:
  // For the blocks that are declared last, and for `kept` more states.
  static Size floats(const Problem& p, Size kept) {
    const Size keys = round_up(p.key_width, kLanes), values = round_up(p.value_width, kLanes);
    return (kept + 3) * keys * values + kChunk * (6 * keys + 5 * values + 5 * kChunk);
  }

  Task(const Problem& p, float* memory, Size kept)
      : p_(p),
        memory_(memory),
        keys_(round_up(p.key_width, kLanes)),
        values_(round_up(p.value_width, kLanes)),
        kept_(take(kept * keys_, values_)) {}

  void aim(Size row, Size head) {
    row_ = p_.rows + row;
    head_ = head;
    key_head_ = head / (p_.heads / p_.key_heads);
    state_at_ = (row * p_.heads + head) * p_.key_width * p_.value_width;
    read_state(p_.in.state, state_);
  }

  void forward(float* y, float* final_state) {
    for (Size first = 0; first < row_->length; first += kChunk) {
      solve(first);
      if (first + count_ > row_->first_query) {
        find_scores();
        product(q_, state_, y_);
        y_.scale_rows(since_start_);
        product(scores_, u_, y_, kAdd);
        for (Size i = max<Size>(row_->first_query - first, 0); i < count_; ++i)
          memcpy(value_of(y, i), y_[i], sizeof(float) * p_.value_width);
      }
      advance();
    }
    write_state(state_, final_state);
  }

  void backward(const float* dy, const float* dfinal, const Operands<float>& to) {
    const Size chunks = ceil_div(row_->length, kChunk);
    for (Size chunk = 0; chunk < chunks; ++chunk) {
      kept(chunk).copy(state_);
      if (chunk + 1 == chunks) break;
      solve(chunk * kChunk);
      advance();
    }
    read_state(dfinal, dstate_);
    for (Size chunk = chunks - 1; chunk >= 0; --chunk) {
      state_.copy(kept(chunk));
      solve(chunk * kChunk);
      find_scores();
      y_.clear();
      for (Size i = max<Size>(row_->first_query - first_, 0); i < count_; ++i)
        memcpy(y_[i], value_of(dy, i), sizeof(float) * p_.value_width);
      pull_back();
      hand_over(to);
    }
    write_state(dstate_, to.state);
  }

 private:
  Block take(Size height, Size width) {
    memory_ += height * width;
    return {memory_ - height * width, height, width};
  }
  Block kept(Size chunk) const { return {kept_[chunk * keys_], keys_, values_}; }

  Size token(Size i) const { return row_->token(first_ + i); }
  Size gate_of(Size i) const { return token(i) * p_.heads + head_; }
  template <class T>
  T* value_of(T* all, Size i) const {
    return all + gate_of(i) * p_.value_width;
  }
  template <class T>
  T* key_of(T* all, Size i) const {
    return all + (token(i) * p_.key_heads + key_head_) * p_.key_width;
  }

  void read_state(const float* all, const Block& to) const {
    to.clear();
    for (Size i = 0; all && i < p_.key_width; ++i)
      memcpy(to[i], all + state_at_ + i * p_.value_width, sizeof(float) * p_.value_width);
  }

  void write_state(const Block& from, float* all) const {
    for (Size i = 0; all && i < p_.key_width; ++i)
      memcpy(all + state_at_ + i * p_.value_width, from[i], sizeof(float) * p_.value_width);
  }

  void read_chunk() {
    q_.clear();
    k_.clear();
    errors_.clear();
    fading_.clear();
    for (Size i = 0; i < kChunk; ++i) {
      const bool is_real = i < count_;
      if (is_real) {
        memcpy(q_[i], key_of(p_.in.q, i), sizeof(float) * p_.key_width);
        memcpy(k_[i], key_of(p_.in.k, i), sizeof(float) * p_.key_width);
        memcpy(errors_[i], value_of(p_.in.v, i), sizeof(float) * p_.value_width);
      }
      beta_[i] = is_real ? p_.in.beta[gate_of(i)] : 0;
      const float kept = is_real ? exponential(splat(p_.in.decay[gate_of(i)]))[0] : 1;
      since_start_[i] = i ? since_start_[i - 1] * kept : kept;
      if (i) add_scaled(fading_[i - 1], kept, kChunk, fading_[i]);
      fading_[i][i] = 1;
    }
  }

  // Finds `u_`, what each token writes, by forward substitution.
  void solve(Size first) {
    first_ = first;
    count_ = min(kChunk, row_->length - first);
    read_chunk();
    turned_keys_.transpose(k_);
    product(k_, turned_keys_, overlaps_);
    fade(overlaps_, 0);
    product(k_, state_, u_);
    for (Size i = 0; i < kChunk; ++i) {
      add_scaled(u_[i], -since_start_[i], values_, errors_[i]);
      subtract_rows(overlaps_[i], 1, u_[0], i, errors_[i]);
      for (Size c = 0; c < values_; ++c) u_[i][c] = beta_[i] * errors_[i][c];
    }
  }

  // Takes from `to` a weighted sum of `count` rows of values.
  void subtract_rows(const float* weights, Size step, const float* rows, Size count,
                     float* to) const {
    const auto in_vectors = [&]<Size Vectors>(Size c) {
      Floats sums[Vectors] = {};
      for (Size j = 0; j < count; ++j)
        for (Size v = 0; v < Vectors; ++v)
          sums[v] = multiply_add(splat(weights[j * step]),
                                 load(rows + j * values_ + c + v * kLanes), sums[v]);
      for (Size v = 0; v < Vectors; ++v)
        store(to + c + v * kLanes, load(to + c + v * kLanes) - sums[v]);
    };
    Size c = 0;
    for (; c + 8 * Size{kLanes} <= values_; c += 8 * Size{kLanes}) in_vectors.operator()<8>(c);
    for (; c < values_; c += kLanes) in_vectors.operator()<1>(c);
  }

  // Keeps the lower triangle, each element times its decay. `diagonal` is 1 to include that.
  void fade(const Block& square, Size diagonal) const {
    for (Size i = 0; i < kChunk; ++i)
      for (Size j = 0; j < kChunk; j += kLanes)
        store(square[i] + j,
              first_lanes(load(square[i] + j) * load(fading_[i] + j), i + diagonal - j));
  }

  void find_scores() const {
    product(q_, turned_keys_, scores_);
    fade(scores_, 1);
  }

  const float* until_end() const { return fading_[kChunk - 1]; }
  float whole_decay() const { return since_start_[kChunk - 1]; }

  void advance() const {
    scale_by(state_.data, state_.size(), whole_decay());
    u_.scale_rows(until_end());
    product_of_transposed(k_, u_, state_, kAdd);
  }

  // From the gradients of the outputs, in `y_`, and of the chunk's last state.
  void pull_back() {
    const Block& dy = y_;
    product(k_, dstate_, dv_);
    dv_.scale_rows(until_end());
    product_of_transposed(scores_, dy, dv_, kAdd);
    for (Size i = kChunk - 1; i >= 0; --i) {
      if (i + 1 < kChunk)
        subtract_rows(overlaps_[i + 1] + i, kChunk, dv_[i + 1], kChunk - 1 - i, dv_[i]);
      dbeta_[i] = dot(dv_[i], errors_[i], values_);
      scale_by(dv_[i], values_, beta_[i]);
    }
    pull_through_states();
    pull_through_triangles();
  }

  // A token's decay acts on what the first state gives from that token on, and on what the tokens
  // before it leave to the last state.
  void pull_through_states() {
    const Block& dy = y_;
    turned_state_.transpose(dstate_);
    product(u_, turned_state_, dk_);
    dk_.scale_rows(until_end());
    float before = whole_decay() * dot(state_.data, dstate_.data, state_.size());
    for (Size i = 0; i < kChunk; ++i) {
      ddecay_[i] = before;
      before += dot(dk_[i], k_[i], keys_);
    }
    turned_state_.transpose(state_);
    product(dy, turned_state_, dq_);
    dq_.scale_rows(since_start_);
    product(dv_, turned_state_, spare_keys_);
    float after = 0;
    for (Size i = kChunk - 1; i >= 0; --i) {
      after += dot(dq_[i], q_[i], keys_) - since_start_[i] * dot(spare_keys_[i], k_[i], keys_);
      ddecay_[i] += after;
      add_scaled(spare_keys_[i], -since_start_[i], keys_, dk_[i]);
    }
    scale_by(dstate_.data, dstate_.size(), whole_decay());
    spare_keys_.copy(q_);
    spare_keys_.scale_rows(since_start_);
    product_of_transposed(spare_keys_, dy, dstate_, kAdd);
    spare_keys_.clear();
    for (Size i = 0; i < kChunk; ++i) add_scaled(k_[i], -since_start_[i], keys_, spare_keys_[i]);
    product_of_transposed(spare_keys_, dv_, dstate_, kAdd);
  }

  // The decay of token `m` acts on each pair of an earlier token with `m` or a later one.
  void pull_through_triangles() {
    turned_values_.transpose(u_);
    product(y_, turned_values_, dscores_);
    product(dv_, turned_values_, doverlaps_);
    scale_by(doverlaps_.data, doverlaps_.size(), -1);
    for (Size i = 1; i < kChunk; ++i) {
      float earlier = 0;
      for (Size j = 0; j < i; ++j) {
        earlier += dscores_[i][j] * scores_[i][j] + doverlaps_[i][j] * overlaps_[i][j];
        ddecay_[j + 1] += earlier;
      }
    }
    fade(dscores_, 1);
    fade(doverlaps_, 0);
    product(dscores_, k_, dq_, kAdd);
    product_of_transposed(dscores_, q_, dk_, kAdd);
    dscores_.transpose(doverlaps_);
    add_scaled(doverlaps_.data, 1, doverlaps_.size(), dscores_.data);
    product(dscores_, k_, dk_, kAdd);
  }

  void hand_over(const Operands<float>& to) const {
    for (Size i = 0; i < count_; ++i) {
      add_to(dq_[i], p_.key_width, key_of(to.q, i));
      add_to(dk_[i], p_.key_width, key_of(to.k, i));
      add_to(dv_[i], p_.value_width, value_of(to.v, i));
      to.decay[gate_of(i)] += ddecay_[i];
      to.beta[gate_of(i)] += dbeta_[i];
    }
  }

  const Problem& p_;
  float* memory_;
  const Size keys_, values_;  // The padded widths.
  const Row* row_ = nullptr;
  Size head_ = 0, key_head_ = 0, state_at_ = 0, first_ = 0, count_ = 0;

  const Block kept_;
  const Block state_ = take(keys_, values_), dstate_ = take(keys_, values_);
  const Block q_ = take(kChunk, keys_), k_ = take(kChunk, keys_), spare_keys_ = take(kChunk, keys_);
  const Block dq_ = take(kChunk, keys_), dk_ = take(kChunk, keys_), dv_ = take(kChunk, values_);
  // Each value less what the state held for its key, and that times beta.
  const Block errors_ = take(kChunk, values_), u_ = take(kChunk, values_);
  const Block y_ = take(kChunk, values_);
  const Block turned_keys_ = take(keys_, kChunk), turned_values_ = take(values_, kChunk);
  const Block turned_state_ = take(values_, keys_);
  // The decay from each token to each later one, and with it `k @ k.T` and `q @ k.T`.
  const Block fading_ = take(kChunk, kChunk);
  const Block overlaps_ = take(kChunk, kChunk), scores_ = take(kChunk, kChunk);
  const Block doverlaps_ = take(kChunk, kChunk), dscores_ = take(kChunk, kChunk);
  float since_start_[kChunk] = {}, beta_[kChunk] = {}, dbeta_[kChunk] = {}, ddecay_[kChunk] = {};
};

// Runs `work(task)` for each value head of each row.
template <class Work>
Error for_each_task(const Call& call, const Problem& p, bool keeps_states, const Work& work) {
  const Size kept = keeps_states ? ceil_div(p.longest, kChunk) : 0;
  const Size each = Task::floats(p, kept), group = p.heads / p.key_heads;
  const Scratch<float> memory(call, min(p.key_heads, call.threads()) * each);
  REQUIRE(memory.data, kNoMemory);
  call.parallel(p.key_heads, [&](Size key_head, Size thread) {
    Task task(p, memory.data + thread * each, kept);
    for (Size row = 0; row < p.row_count; ++row) {
      for (Size head = key_head * group; head < (key_head + 1) * group; ++head) {
        task.aim(row, head);
        work(task);
      }
    }
  });
  return nullptr;
}

// An output that starts as a copy of `from`, or else as zeros.
Error begin(const Call& call, size_t index, const Tensor& like, const float* from, float*& data) {
  TRY(call.output(index, like, data));
  if (like.size() && from) memcpy(data, from, sizeof(float) * like.size());
  if (like.size() && !from) memset(data, 0, sizeof(float) * like.size());
  return nullptr;
}

constexpr Error kStateWithMaps = "a state cannot enter or leave unpadded tokens";

}  // namespace

Error delta_rule(const Call& call) {
  const Tensor q = call.input(kQ);
  const Scratch<Row> rows(call, q.size() ? q.rows() : 0);
  Problem p;
  p.rows = rows.data;
  TRY(read(call, p));
  REQUIRE(!call.input(kSlots).given || !(p.in.state || call.wants(1)), kStateWithMaps);
  float *y = nullptr, *final_state = nullptr;
  TRY(call.output(0, call.input(kV), y));
  if (call.wants(1)) TRY(begin(call, 1, p.state, p.in.state, final_state));
  return for_each_task(call, p, false, [&](Task& task) { task.forward(y, final_state); });
}

Error delta_rule_gradient(const Call& call) {
  const Tensor q = call.input(kQ), dy = call.input(kDy), dfinal = call.input(kDState);
  const Scratch<Row> rows(call, q.size() ? q.rows() : 0);
  Problem p;
  p.rows = rows.data;
  TRY(read(call, p));
  REQUIRE(dy.is_like(call.input(kV)), "dy must be like the output");
  REQUIRE(!dfinal.given || dfinal.is_like(p.state), "dstate must be like the state");
  REQUIRE(!call.input(kSlots).given || !(p.in.state || dfinal.given || call.wants(kState)),
          kStateWithMaps);
  Operands<float> to{};
  float** const outputs[] = {&to.q, &to.k, &to.v, &to.decay, &to.beta};
  for (size_t index = 0; index < kState; ++index)
    TRY(begin(call, index, call.input(index), nullptr, *outputs[index]));
  if (call.wants(kState)) TRY(begin(call, kState, p.state, dfinal.as<float>(), to.state));
  return for_each_task(call, p, true,
                       [&](Task& task) { task.backward(dy.as<float>(), dfinal.as<float>(), to); });
}
