// Kernels run at once, as CPU kernels on the same memory.

#pragma once

#include "order.h"
#include "random.h"

namespace {

// In the order of build.py's, which says what they mean.
enum Trait {
  AS_IT_IS = 1 << 0,
  HOST_SCALARS = 1 << 1,
  INDEXES = 1 << 2,
  WAITS = 1 << 3,
  NOT_DETERMINISTIC = 1 << 4,
  SOFTMAX = 1 << 5,
  ASSERTS = 1 << 6,
  ADDS = 1 << 7,
  FUSED = 1 << 8,
};
// A multiple of what any CPU's loops take at once.
constexpr int64_t VECTOR = 128;

// Replaces each tensor in a value, which may be a list.
template <class Change>
void change_tensors(IValue& value, Change change) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = change(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t n = 0; n < list.size(); ++n)
      if (IValue item = list.get(n); item.isTensor() && item.toTensor().defined())
        list.set(n, change(item.toTensor()));
    value = list;
  }
}

struct OnTwins : c10::OperatorKernel {
  std::string name;
  int traits;
  OnTwins(std::string name, int traits) : name(std::move(name)), traits(traits) {}

  void operator()(const c10::OperatorHandle& op, DispatchKeySet, torch::jit::Stack* stack) {
    if (traits & AS_IT_IS) return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
    auto& arguments = op.schema().arguments();
    size_t first = stack->size() - arguments.size();
    if ((traits & NOT_DETERMINISTIC) && uses_atomics(op.schema(), &(*stack)[first]))
      at::globalContext().alertNotDeterministic(name);
    DeviceIndex card = -1;
    bool waits = traits & WAITS;
    std::vector<Use> uses;
    std::vector<Tensor> twins;
    std::optional<Device> stray;
    IValue* generator = nullptr;

    for (size_t n = 0; n < arguments.size(); ++n) {
      IValue& value = (*stack)[first + n];
      bool writes = arguments[n].alias_info() && arguments[n].alias_info()->isWrite();
      bool is_index = (traits & INDEXES) && arguments[n].name() == "indices";
      if (arguments[n].name() == "generator") generator = &value;
      if (value.isDevice() && value.toDevice().is_cuda())
        card = card_of(value.toDevice()), value = Device(c10::kCPU);
      change_tensors(value, [&](const Tensor& tensor) {
        waits |= is_index && (!tensor.is_cuda() || tensor.scalar_type() == c10::kBool);
        if (!tensor.is_cuda()) {
          bool is_scalar = (traits & HOST_SCALARS) && !tensor.dim() && !writes;
          if (!is_scalar && !is_index) stray = tensor.device();
          return tensor;
        }
        if (card >= 0 && card != tensor.get_device()) stray = tensor.device();
        if (card < 0) card = tensor.get_device();
        for (size_t seen = 0; seen < uses.size(); ++seen)
          if (uses[seen].tensor.is_same(tensor)) return uses[seen].writes |= writes, twins[seen];
        uses.push_back({tensor, writes});
        return twins.emplace_back(twin_of(tensor));
      });
    }
    Plain plain;
    // Only a generator has led here, which the CPU kernel refuses.
    if (card < 0) return op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
    TORCH_CHECK(
        !stray,
        "Expected all tensors to be on the same device, but found at least two devices, cuda:",
        int(card), " and ", *stray, "! (in ", name, ")");
    if (generator) *generator = next_draw(*generator, card);

    Moment now = launch(name.c_str(), card, uses);
    if (waits) host_waits(clock_of(now.stream), name.c_str());
    try {
      compute(op, *stack, first);
    } catch (const c10::Error& error) {
      if (!(traits & ASSERTS) || !is_about_values(error)) throw;
      state.error = "device-side assert triggered";
      // Without a result, the host could not go on to its next wait.
      require_sound(!op.schema().returns().empty());
      stack->resize(first);
    }

    for (size_t n = 0; n < uses.size(); ++n)
      if (uses[n].writes) follow(uses[n].tensor, twins[n]);
    for (size_t n = first; n < stack->size(); ++n)
      change_tensors((*stack)[n], [&](const Tensor& result) {
        for (size_t seen = 0; seen < uses.size(); ++seen) {
          if (twins[seen].is_same(result)) return uses[seen].tensor;
          if (twins[seen].is_alias_of(result))
            return shaped_like(result, uses[seen].tensor.storage(), DispatchKey::CUDA);
        }
        return adopt(result, card, now);
      });
  }

  void compute(const c10::OperatorHandle& op, torch::jit::Stack& stack, size_t first) const {
    auto run = [&] { op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), &stack); };
    if (traits & FUSED) return in_whole_vectors(op.schema(), &stack[first], run);
    if ((traits & ADDS) && is_half(stack[first]) && is_half(stack[first + 1]))
      return in_float(op.schema(), stack, first, run);
    auto narrow = traits & SOFTMAX ? widen_softmax(stack, first) : std::nullopt;
    run();
    if (narrow) stack.back() = stack.back().toTensor().to(*narrow);
  }

  // A card rounds every number alike. A CPU treats those after its last whole vector otherwise.
  template <class Run>
  static void in_whole_vectors(const c10::FunctionSchema& schema, IValue* given, Run run) {
    std::vector<std::pair<Tensor, Tensor>> padded;
    for (size_t n = 0; n < schema.arguments().size(); ++n)
      if (given[n].isTensorList() && schema.arguments()[n].name() != "state_steps")
        change_tensors(given[n], [&](const Tensor& tensor) {
          Tensor flat = tensor.as_strided({tensor.numel()}, {1});
          Tensor whole = flat.new_zeros({(flat.numel() / VECTOR + 1) * VECTOR});
          padded.emplace_back(flat, whole.narrow(0, 0, flat.numel()).copy_(flat));
          return whole;
        });
    run();
    for (auto& [flat, result] : padded) flat.copy_(result);
  }

  // A card adds halves as floats, and rounds once.
  template <class Run>
  static void in_float(const c10::FunctionSchema& schema, torch::jit::Stack& stack, size_t first,
                       Run run) {
    Tensor left = stack[first].toTensor(), right = stack[first + 1].toTensor();
    if (left.dtype() != right.dtype()) return run();
    stack[first] = left.to(c10::kFloat), stack[first + 1] = right.to(c10::kFloat);
    run();
    Tensor sum = stack.back().toTensor();
    stack.back() = schema.is_mutable() ? left.copy_(sum) : sum.to(left.dtype());
  }

  static bool is_half(const IValue& value) {
    return value.isTensor() && c10::isReducedFloatingType(value.toTensor().scalar_type());
  }

  // Where it depends on the arguments, by the documentation of use_deterministic_algorithms.
  bool uses_atomics(const c10::FunctionSchema& schema, const IValue* given) const {
    auto called = [&](const char* argument) {
      return given[*schema.argumentIndexWithName(argument)];
    };
    if (name.starts_with("cumsum")) {
      bool is_cast = !called("dtype").isNone();
      return !c10::isIntegralType(
          is_cast ? called("dtype").toScalarType() : given[0].toTensor().scalar_type(), true);
    }
    if (name == "bincount")
      return called("weights").isTensor() && called("weights").toTensor().defined();
    if (name.starts_with("scatter_reduce")) return called("reduce").toStringView() == "prod";
    if (name == "_embedding_bag_dense_backward") return called("mode").toInt() == 2;
    return true;
  }

  // The host sees shapes and types, so those errors are raised as on a CPU.
  static bool is_about_values(const c10::Error& error) {
    for (auto* words : {"out of bounds", "index out of range", "probability tensor",
                        "between 0 and 1", "invalid multinomial", "single nonzero value"})
      if (error.msg().find(words) != std::string::npos) return true;
    return false;
  }

  // Only CUDA's kernels go from half to float and back. Returns the type that a gradient must get.
  static std::optional<c10::ScalarType> widen_softmax(torch::jit::Stack& stack, size_t first) {
    IValue& last = stack.back();
    if (!last.isBool())
      return std::exchange(last, stack[first].toTensor().scalar_type()).toScalarType();
    if (std::exchange(last, false).toBool()) stack[first] = stack[first].toTensor().to(c10::kFloat);
    return std::nullopt;
  }

  static at::Generator next_draw(const IValue& given, DeviceIndex card) {
    bool is_given = given.isGenerator() && given.toGenerator().defined();
    at::Generator generator = is_given ? given.toGenerator() : state.cards[card].generator;
    TORCH_CHECK(generator.device().is_cuda(),
                "Expected a 'cuda' device type for generator but found 'cpu'");
    return generator.get<CardGenerator>()->next_draw();
  }

  // The kernel may have resized the twin.
  static void follow(const Tensor& tensor, const Tensor& twin) {
    auto& storage = tensor.storage();
    if (twin.storage().nbytes() != storage.nbytes() ||
        !twin.storage().is_alias_of(block_of(storage).host)) {
      storage.set_data_ptr_noswap(onto_card(twin.storage(), tensor.get_device()));
      storage.set_nbytes(twin.storage().nbytes());
    }
    if (tensor.sizes() != twin.sizes() || tensor.strides() != twin.strides())
      tensor.unsafeGetTensorImpl()->set_sizes_and_strides(twin.sizes(), twin.strides(),
                                                          twin.storage_offset());
  }

  Tensor adopt(const Tensor& result, DeviceIndex card, Moment now) const {
    c10::Storage storage(c10::Storage::use_byte_size_t(), result.storage().nbytes(),
                         onto_card(result.storage(), card), card_allocator, true);
    Tensor tensor = shaped_like(result, std::move(storage), DispatchKey::CUDA);
    if (name.starts_with("empty")) return tensor;
    Findings none;
    Lock lock(state.mutex);
    note({tensor, true}, now, name.c_str(), none);
    return tensor;
  }
};

Tensor& copy_(Tensor& to, const Tensor& from, bool non_blocking) {
  if (!to.numel() || to.is_same(from)) return to;
  TORCH_CHECK_NOT_IMPLEMENTED(!from.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (to.is_meta()) return to;
  Plain plain;
  if (from._is_zerotensor()) return to.zero_();
  if (to.is_cuda() && from.is_cuda()) {
    Guard guard;
    auto order = [&](const Tensor& before, const Tensor& after) {
      Clock clock = clock_of(current_streams[before.get_device()]);
      guard.block(&clock, guard.getStream(after.device()));
    };
    order(to, from);
    launch("copy_", from.get_device(), {{from, false}, {to, true}});
    order(from, to);
    twin_of(to).copy_(twin_of(from));
    return to;
  }
  const Tensor &on_card = to.is_cuda() ? to : from, &on_host = to.is_cuda() ? from : to;
  Moment now = launch(to.is_cuda() ? "a copy to the card" : "a copy to the host",
                      on_card.get_device(), {{on_card, to.is_cuda()}});
  bool is_late = non_blocking && PinnedAllocator::holds(on_host.storage().data());
  // From pageable memory, the driver takes the data at once.
  if (!is_late && !(non_blocking && to.is_cuda())) host_waits(clock_of(now.stream), "copy_");
  complete_copies([&](auto& copy) {
    return copy.to_host && copy.when.stream == now.stream && copy.pinned.is_alias_of(on_host);
  });
  Tensor target = to.is_cuda() ? twin_of(to) : to;
  target.copy_(from.is_cuda() ? twin_of(from) : from);
  if (is_late) {
    LateCopy copy{now, shaped_like(on_host, on_host.storage(), DispatchKey::CPU),
                  on_host.clone(c10::MemoryFormat::Contiguous), !to.is_cuda()};
    if (copy.to_host)
      copy.pinned.fill_(to.is_floating_point() ? c10::Scalar(NAN) : c10::Scalar(113));
    Lock lock(state.mutex);
    state.late.push_back(std::move(copy));
  }
  return to;
}

void record_stream(Tensor& tensor, Stream stream) {
  card_allocator->recordStream(tensor.storage().data_ptr(), stream);
}

void resize_storage(const Tensor& tensor, int64_t bytes) {
  auto& storage = tensor.storage();
  c10::Storage host = host_storage(bytes), old = block_of(storage).host;
  if (size_t kept = std::min<size_t>(bytes, old.nbytes()))
    std::memcpy(host.mutable_data(), old.data(), kept);
  storage.set_data_ptr_noswap(onto_card(std::move(host), tensor.get_device()));
  storage.set_nbytes(bytes);
}

}  // namespace
