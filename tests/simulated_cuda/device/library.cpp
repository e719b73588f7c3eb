// Fills the empty CUDA slots of a CPU-only torch, and gives Python the controls.

#include <ATen/detail/CUDAHooksInterface.h>
#include <pthread.h>
#include <torch/library.h>

#include "kernels.h"

namespace {

// torch looks it up by this name.
struct CUDAHooks : at::CUDAHooksInterface {
  explicit CUDAHooks(at::CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return card_count(); }
  bool hasCUDA() const override { return card_count(); }
  int getNumGPUs() const override { return card_count(); }
  DeviceIndex deviceCount() const override { return card_count(); }
  DeviceIndex current_device() const override { return current_card; }
  DeviceIndex getCurrentDevice() const override { return current_card; }
  bool hasPrimaryContext(DeviceIndex card) const override { return state.cards[card].has_context; }
  bool isPinnedPtr(const void* data) const override { return PinnedAllocator::holds(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator; }
  c10::Allocator* getCUDADeviceAllocator() const override { return card_allocator; }
  void deviceSynchronize(DeviceIndex card) const override { Guard().synchronizeDevice(card); }
  at::Generator getNewGenerator(DeviceIndex card) const override {
    return at::make_generator<CardGenerator>(card);
  }
  const at::Generator& getDefaultGenerator(DeviceIndex card) const override {
    return state.cards[card < 0 ? current_card : card].generator;
  }
};

int64_t begin_collective(at::TensorList reads, at::TensorList writes) {
  std::vector<Use> uses;
  for (auto& tensor : reads) uses.push_back({tensor, false});
  for (auto& tensor : writes) uses.push_back({tensor, true});
  Moment now = launch("a collective", uses.at(0).tensor.get_device(), uses);
  Lock lock(state.mutex);
  state.pending[++state.last_pending] = {now, state.streams[now.stream]};
  for (auto& tensor : writes) block_of(tensor.storage()).collectives.push_back(state.last_pending);
  return state.last_pending;
}

template <class Function>
auto anywhere(Function function) {
  return torch::dispatch(DispatchKey::CompositeExplicitAutograd, function);
}

torch::Library& kernels() {
  static auto* library =
      new torch::Library(torch::Library::IMPL, "aten", DispatchKey::CUDA, __FILE__, __LINE__);
  return *library;
}

}  // namespace

namespace at {
REGISTER_CUDA_HOOKS(CUDAHooks)
}
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

TORCH_LIBRARY(simulated, library) {
  library.def("twin", anywhere(&twin_of));
  library.def("default_generator",
              anywhere([](int64_t card) { return state.cards[card].generator; }));
  library.def("resize_storage", anywhere(&resize_storage));
  library.def("begin_collective", anywhere(&begin_collective));
}

extern "C" {

void sim_start(void (*tell)(const char*, const char*)) {
  state.tell = tell;
  for (int card = 0; card < MOST_CARDS; ++card)
    state.cards[card].generator = at::make_generator<CardGenerator>(card);
  c10::SetAllocator(CUDA, card_allocator);
  kernels().impl("copy_", copy_).impl("record_stream", record_stream);
  pthread_atfork(nullptr, nullptr, [] {
    state.is_forked = state.is_started;
    new (&state.mutex) std::recursive_mutex;
  });
}

void sim_add_kernel(const char* name, int traits) {
  kernels().impl(name,
                 torch::CppFunction::makeFromBoxedFunctor(std::make_unique<OnTwins>(name, traits)));
}

// One that is stuck holds up no kernel, but every host wait behind it.
void sim_end_collective(int number, bool is_stuck) {
  Lock lock(state.mutex);
  if (!is_stuck)
    state.pending.erase(number);
  else if (state.pending.count(number))
    state.pending[number].is_stuck = true;
  state.changed.notify_all();
}

// Whether the card will ever reach that collective.
bool sim_reaches(int number) {
  Lock lock(state.mutex);
  auto own = state.pending.find(number);
  for (auto& [_, kernel] : state.pending)
    if (kernel.hangs && own != state.pending.end() && kernel.when.precedes(own->second.after))
      return false;
  return state.error.empty();
}

// As cudaFree does. The host learns nothing from it, so that it hides no race.
void sim_wait_until_idle() {
  block_until([] { return state.pending.empty(); });
}

void sim_hang() {
  Lock lock(state.mutex);
  int stream = current_streams[current_card];
  state.pending[++state.last_pending] = {
      {stream, state.streams[stream].tick(stream)}, {}, true, true};
}

void sim_fail(const char* error) {
  Lock lock(state.mutex);
  state.error = error;
}

void sim_set_memory(size_t bytes) { state.limit = bytes; }
int sim_card_count() { return card_count(); }
void sim_tell_of_waits(bool tells) { state.tells_of_waits = tells; }
bool sim_has_context(int card) { return state.cards[card].has_context; }
bool sim_is_forked() { return state.is_forked; }
int sim_kernels() { return state.kernels; }
int sim_waits() { return state.waits; }
int sim_current_card() { return current_card; }

void sim_set_card(int card, bool takes_it) {
  current_card = card;
  state.cards[card].has_context |= takes_it;
}

}  // extern "C"
