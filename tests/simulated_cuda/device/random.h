// A card's random numbers.

#pragma once

#include "memory.h"

namespace {

// Like Philox, it is a seed and an offset. Each draw gets a CPU generator that follows from both.
struct CardGenerator : c10::GeneratorImpl {
  uint64_t words[2] = {c10::detail::getNonDeterministicRandom(), 0};

  explicit CardGenerator(DeviceIndex card)
      : GeneratorImpl(Device(CUDA, card), DispatchKeySet(DispatchKey::CUDA)) {}
  void set_current_seed(uint64_t seed) override { words[0] = seed, words[1] = 0; }
  uint64_t current_seed() const override { return words[0]; }
  void set_offset(uint64_t offset) override { words[1] = offset; }
  uint64_t get_offset() const override { return words[1]; }
  uint64_t seed() override {
    return set_current_seed(c10::detail::getNonDeterministicRandom()), words[0];
  }
  void set_state(const c10::TensorImpl& saved) override {
    at::detail::check_rng_state(saved);
    TORCH_CHECK(saved.numel() == sizeof words, "RNG state is wrong size");
    std::memcpy(words, saved.data(), sizeof words);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto saved = c10::make_intrusive<c10::TensorImpl>(host_storage(sizeof words),
                                                      DispatchKeySet(DispatchKey::CPU),
                                                      caffe2::TypeMeta::Make<uint8_t>());
    saved->set_sizes_contiguous({sizeof words});
    std::memcpy(saved->mutable_data(), words, sizeof words);
    return saved;
  }
  GeneratorImpl* clone_impl() const override {
    auto* copy = new CardGenerator(device_.index());
    std::memcpy(copy->words, words, sizeof words);
    return copy;
  }
  at::Generator next_draw() {
    std::lock_guard lock(mutex_);
    uint64_t mixed = words[0] ^ ((words[1] += 4) * 0x9E3779B97F4A7C15);
    mixed = (mixed ^ mixed >> 31) * 0xD6E8FEB86659FD93;
    return at::detail::createCPUGenerator(mixed ^ mixed >> 32);
  }
};

}  // namespace
