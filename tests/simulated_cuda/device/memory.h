// A card's memory, pinned memory, and the CPU tensors that lie behind a card's.

#pragma once

#include "state.h"

namespace {

void free_block(void* pointer) {
  std::unique_ptr<Block> block(static_cast<Block*>(pointer));
  Lock lock(state.mutex);
  state.cards[block->card].used -= block->bytes;
  for (auto& access : block->accesses) {
    auto& recorded = block->recorded_streams;
    bool is_over =
        access.when.precedes(state.host) || access.when.precedes(state.streams[block->stream]);
    if (!is_over && !std::count(recorded.begin(), recorded.end(), access.when.stream))
      state.freed_early.emplace_back(Block{{}, block->card, block->stream, block->bytes}, access);
  }
}

c10::DataPtr onto_card(c10::Storage host, DeviceIndex card) {
  touch(card);
  size_t bytes = (host.nbytes() + 511) / 512 * 512;
  int stream = current_streams[card];
  Findings findings;
  {
    Lock lock(state.mutex);
    Card& own = state.cards[card];
    TORCH_CHECK_WITH(OutOfMemoryError, own.used + bytes <= state.limit,
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes. GPU ", int(card),
                     " has a total capacity of ", state.limit, " bytes.");
    own.peak = std::max(own.peak, own.used += bytes);
    std::erase_if(state.freed_early, [&](auto& entry) {
      auto& [freed, access] = entry;
      if (access.when.precedes(state.host) || access.when.precedes(state.streams[freed.stream]))
        return true;
      if (freed.stream != stream || !bytes || bytes > freed.bytes) return false;
      findings.push_back(c10::str("stream ", stream, " may reuse freed memory that ", access.name,
                                  " on stream ", access.when.stream, " still uses"));
      return true;
    });
  }
  tell(findings);
  auto address = bytes ? reinterpret_cast<uintptr_t>(host.data()) | OFF_HOST : 0;
  return {reinterpret_cast<void*>(address), new Block{std::move(host), card, stream, bytes},
          free_block, Device(CUDA, card)};
}

c10::Storage host_storage(size_t bytes) {
  return {c10::Storage::use_byte_size_t(), int64_t(bytes), c10::GetCPUAllocator(), true};
}

Block& block_of(const c10::Storage& storage) {
  auto* block = storage.data_ptr().cast_context<Block>(free_block);
  TORCH_CHECK(block, "This storage was not allocated on the card");
  return *block;
}

struct CardAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override {
    return onto_card(host_storage(bytes), current_card);
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    auto on_host = [](const void* p) { return reinterpret_cast<void*>(uintptr_t(p) & ~OFF_HOST); };
    std::memcpy(on_host(to), on_host(from), bytes);
  }
  bool initialized() override { return state.is_started; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr& data, Stream stream) override {
    Lock lock(state.mutex);
    if (auto* block = data.cast_context<Block>(free_block))
      block->recorded_streams.push_back(stream.id());
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex card) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = state.cards[card].used;
    stats.allocated_bytes[0].peak = state.cards[card].peak;
    stats.reserved_bytes = stats.allocated_bytes;
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex) override {}
  void resetPeakStats(DeviceIndex card) override {
    state.cards[card].peak = state.cards[card].used;
  }
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex card) override {
    return {state.limit - state.cards[card].used, state.limit};
  }
};

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    touch(current_card);
    auto* data = static_cast<char*>(std::aligned_alloc(64, bytes / 64 * 64 + 64));
    Lock lock(state.mutex);
    state.pinned[data] = bytes;
    return {data, data, release, Device(c10::kCPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }
  static void release(void* data) {
    Lock lock(state.mutex);
    state.pinned.erase(static_cast<char*>(data));
    std::free(data);
  }
  static bool holds(const void* data) {
    Lock lock(state.mutex);
    auto after = state.pinned.upper_bound(static_cast<const char*>(data));
    return after != state.pinned.begin() &&
           data <= std::prev(after)->first + std::prev(after)->second;
  }
};

auto* const card_allocator = new CardAllocator;
auto* const pinned_allocator = new PinnedAllocator;

Tensor shaped_like(const Tensor& like, c10::Storage storage, DispatchKey key) {
  Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), DispatchKeySet(key),
                                                           like.dtype());
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
  impl->_set_conj(like.is_conj());
  impl->_set_neg(like.is_neg());
  return tensor;
}

// A CPU tensor on the same memory.
Tensor twin_of(const Tensor& tensor) {
  const c10::Storage& host = block_of(tensor.storage()).host;
  TORCH_CHECK(host.nbytes() || !tensor.numel(),
              "CUDA error: an illegal memory access was encountered");
  return shaped_like(tensor, host, DispatchKey::CPU);
}

// What CPU kernels call in turn is no business of autograd's, autocast's or a Python mode's.
struct Plain : c10::impl::ExcludeDispatchKeyGuard {
  Plain()
      : ExcludeDispatchKeyGuard(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                c10::autocast_dispatch_keyset | c10::python_ks) {}
};

}  // namespace
