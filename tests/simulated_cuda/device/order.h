// Streams and events, as vector clocks: what a real card would be free to run in another order.

#pragma once

#include "memory.h"

namespace {

void note(const Use& use, Moment now, const char* name, Findings& findings) {
  const Tensor& tensor = use.tensor;
  if (!tensor.numel()) return;
  int64_t span = 1, width = tensor.element_size();
  for (int64_t d = 0; d < tensor.dim(); ++d) span += (tensor.size(d) - 1) * tensor.stride(d);
  Access own{now, tensor.storage_offset() * width, (tensor.storage_offset() + span) * width,
             use.writes, name};
  auto& accesses = block_of(tensor.storage()).accesses;
  std::erase_if(accesses, [&](const Access& old) {
    if (old.when.precedes(state.host)) return true;
    if (old.when.precedes(state.streams[now.stream]))
      return own.begin <= old.begin && old.end <= own.end &&
             (own.writes || (!old.writes && old.when.stream == now.stream));
    if ((old.writes || own.writes) && old.begin < own.end && own.begin < old.end)
      findings.push_back(c10::str(name, own.writes ? " writes" : " reads", " on stream ",
                                  now.stream, " what ", old.name, old.writes ? " writes" : " reads",
                                  " on stream ", old.when.stream));
    return false;
  });
  accesses.push_back(own);
}

// Kernels cannot be put off, so one that needs a collective's memory holds up the host.
Moment launch(const char* name, DeviceIndex card, const std::vector<Use>& uses) {
  touch(card);
  require_sound(false);
  for (auto& use : uses) {
    auto& awaited = block_of(use.tensor.storage()).collectives;
    block_until([&] {
      std::erase_if(awaited,
                    [](int n) { return !state.pending.count(n) || state.pending[n].is_stuck; });
      return awaited.empty();
    });
  }
  Findings findings;
  Lock lock(state.mutex);
  int stream = current_streams[card];
  state.streams[stream].join(state.host);
  Moment now{stream, state.streams[stream].tick(stream)};
  for (auto& use : uses) note(use, now, name, findings);
  ++state.kernels;
  lock.unlock();
  tell(findings);
  return now;
}

bool is_held_up(const Clock& clock) {
  for (auto& [_, kernel] : state.pending)
    if (kernel.when.precedes(clock)) return true;
  return false;
}

template <class Condition>
void complete_copies(Condition is_due) {
  std::vector<LateCopy> due;
  {
    Lock lock(state.mutex);
    std::erase_if(state.late,
                  [&](auto& copy) { return is_due(copy) && (due.push_back(copy), true); });
  }
  Plain plain;
  for (auto& copy : due) {
    if (copy.to_host)
      copy.pinned.copy_(copy.data);
    else if (std::memcmp(copy.pinned.contiguous().const_data_ptr(), copy.data.const_data_ptr(),
                         copy.data.nbytes()))
      tell({"the host changed pinned memory before its copy to the card was known to be over"});
  }
}

void host_learns(const Clock& clock) {
  block_until([&] { return !is_held_up(clock); });
  {
    Lock lock(state.mutex);
    state.host.join(clock);
  }
  complete_copies([](auto& copy) { return copy.when.precedes(state.host); });
}

Clock clock_of(int stream) {
  Lock lock(state.mutex);
  return state.streams[stream];
}

void host_waits(const Clock& clock, const char* why, bool is_explicit = false) {
  require_sound(true);
  ++state.waits;
  if (state.tells_of_waits) state.tell(is_explicit ? "explicit wait" : "wait", why);
  host_learns(clock);
}

bool is_over(const Clock& clock) {
  require_sound(true);
  if (Lock lock(state.mutex); is_held_up(clock)) return false;
  host_learns(clock);
  return true;
}

struct Guard : c10::impl::DeviceGuardImplInterface {
  static Stream named(int stream, DeviceIndex card) {
    return Stream(Stream::UNSAFE, Device(CUDA, card), stream);
  }
  static Clock& of(void* event) { return *static_cast<Clock*>(event); }

  c10::DeviceType type() const override { return CUDA; }
  DeviceIndex deviceCount() const noexcept override { return card_count(); }
  Device getDevice() const override { return {CUDA, current_card}; }
  void setDevice(Device device) const override { current_card = card_of(device); }
  void uncheckedSetDevice(Device device) const noexcept override { current_card = device.index(); }
  Device exchangeDevice(Device device) const override {
    return {CUDA, std::exchange(current_card, card_of(device))};
  }

  Stream getStream(Device device) const override {
    return named(current_streams[card_of(device)], card_of(device));
  }
  Stream getDefaultStream(Device device) const override {
    return named(card_of(device), card_of(device));
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream getNewStream(Device device, int) const override {
    touch(card_of(device));
    Lock lock(state.mutex);
    state.streams.emplace_back();
    state.card_of_stream.push_back(card_of(device));
    return named(state.streams.size() - 1, card_of(device));
  }
  Stream exchangeStream(Stream stream) const override {
    DeviceIndex card = stream.device_index();
    return named(std::exchange(current_streams[card], stream.id()), card);
  }
  bool queryStream(const Stream& stream) const override { return is_over(clock_of(stream.id())); }
  void synchronizeStream(const Stream& stream) const override {
    host_waits(clock_of(stream.id()), "Stream.synchronize");
  }
  void synchronizeDevice(DeviceIndex card) const override {
    touch(card);
    Clock all;
    Lock lock(state.mutex);
    for (size_t n = 0; n < state.streams.size(); ++n)
      if (state.card_of_stream[n] == card) all.join(state.streams[n]);
    lock.unlock();
    host_waits(all, "synchronize", true);
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    if (!*event) *event = new Clock;
    of(*event) = clock_of(stream.id());
  }
  void block(void* event, const Stream& stream) const override {
    Lock lock(state.mutex);
    if (event) state.streams[stream.id()].join(of(event));
  }
  bool queryEvent(void* event) const override { return !event || is_over(of(event)); }
  void synchronizeEvent(void* event) const override {
    if (event) host_waits(of(event), "Event.synchronize", true);
  }
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    delete static_cast<Clock*>(event);
  }
  double elapsedTime(void*, void*, DeviceIndex) const override { return 0; }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    card_allocator->recordStream(data, stream);
  }
};

}  // namespace
