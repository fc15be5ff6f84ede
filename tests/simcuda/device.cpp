// A "cuda" device for torch's CPU build: host memory and the CPU's kernels, under CUDA's rules.
// It uses private interfaces of the pinned torch, and must be loaded before `import torch`.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <set>

using at::Tensor;
using c10::Device;
using c10::DeviceIndex;
using c10::DispatchKey;
using c10::IValue;
using c10::Storage;

namespace {

constexpr auto kCuda = c10::DeviceType::CUDA;
constexpr DeviceIndex kDevices = 16;
// Memory that has no value yet reads as NaN, or as -1.
constexpr int kPoison = 0xff;

// Objects made with `new` are never destroyed, since tensors are still freed during exit.
thread_local DeviceIndex current = 0;
std::recursive_mutex mutex;
void (*on_sync)(const char*) = nullptr;
bool busy = false;

// ---- The host and the device run side by side ----

// Non-blocking copies to the host that the host has not waited for: (target, values).
auto& unfinished_copies = *new std::vector<std::pair<Tensor, Tensor>>;

void finish_copies() {
  std::lock_guard guard(mutex);
  for (auto& [target, values] : std::exchange(unfinished_copies, {}))
    std::memcpy(target.data_ptr(), values.data_ptr(), target.nbytes());
}

void synchronize(const char* cause) {
  finish_copies();
  if (on_sync) on_sync(cause);
}

// ---- Memory ----

void* allocate_poisoned(size_t size) {
  if (!size) return nullptr;
  return std::memset(aligned_alloc(512, (size + 511) / 512 * 512), kPoison, size);
}

c10::CachingAllocator::Stat allocated[kDevices];

// Host memory that counts as a device's while it lives.
struct Allocation {
  std::shared_ptr<const void> owner;
  size_t size;
  DeviceIndex index;

  static c10::DataPtr of(void* data, std::shared_ptr<const void> owner, size_t size, Device on) {
    std::lock_guard guard(mutex);
    allocated[on.index()].increase(size);
    return {data, new Allocation{std::move(owner), size, on.index()}, release, on};
  }
  static void release(void* context) {
    std::unique_ptr<Allocation> self(static_cast<Allocation*>(context));
    std::lock_guard guard(mutex);
    allocated[self->index].decrease(self->size);
  }
};

c10::DataPtr allocate_on(Device device, size_t size) {
  void* data = allocate_poisoned(size);
  return Allocation::of(data, {data, free}, size, device);
}

// It keeps no cache, so it reserves what it allocates.
struct DeviceAllocator : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override { return allocate_on({kCuda, current}, size); }
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex index) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0] = stats.reserved_bytes[0] = allocated[index];
    return stats;
  }
  void resetAccumulatedStats(DeviceIndex index) override { allocated[index].reset_accumulated(); }
  void resetPeakStats(DeviceIndex index) override { allocated[index].reset_peak(); }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
} device_allocator;

auto& pinned_sizes = *new std::map<const char*, size_t>;

// A size of 0 unpins.
void set_pinned(const void* data, size_t size) {
  std::lock_guard guard(mutex);
  if (size) pinned_sizes[static_cast<const char*>(data)] = size;
  else pinned_sizes.erase(static_cast<const char*>(data));
}

bool is_pinned(const void* data) {
  std::lock_guard guard(mutex);
  auto* address = static_cast<const char*>(data);
  auto after = pinned_sizes.upper_bound(address);
  if (after == pinned_sizes.begin()) return false;
  auto [start, size] = *std::prev(after);
  return address < start + size;
}

struct PinnedAllocator : DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    void* data = allocate_poisoned(size);
    set_pinned(data, size);
    return {data, data, [](void* data) { set_pinned(data, 0), free(data); }, Device(at::kCPU)};
  }
} pinned_allocator;

// ---- Devices, streams and events. There is one stream, on which all work is done at once. ----

struct Guard : c10::impl::DeviceGuardImplInterface {
  using Stream = c10::Stream;
  c10::DeviceType type() const override { return kCuda; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return {kCuda, current}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current = device.index();
  }
  Device exchangeDevice(Device device) const override {
    auto before = getDevice();
    setDevice(device);
    return before;
  }
  Stream getStream(Device device) const override {
    return Stream(Stream::DEFAULT, device.has_index() ? device : getDevice());
  }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return !busy; }
  bool queryStream(const Stream&) const override { return !busy; }
  void synchronizeStream(const Stream&) const override { synchronize("synchronize"); }
  void synchronizeEvent(void*) const override { synchronize("synchronize"); }
  void synchronizeDevice(const DeviceIndex) const override { synchronize("synchronize"); }
};

// ---- Random numbers ----

struct Generator : c10::GeneratorImpl {
  mutable at::Generator inner = at::detail::createCPUGenerator();
  uint64_t given_seed;

  Generator(DeviceIndex index)
      : GeneratorImpl(Device(kCuda, index), c10::DispatchKeySet(DispatchKey::CUDA)) {
    set_current_seed(c10::default_rng_seed_val);
  }
  // Like Philox, it uses all 64 bits of a seed, and draws other numbers than the CPU's generator.
  void set_current_seed(uint64_t seed) override {
    given_seed = seed;
    inner.set_current_seed((seed * 0x9E3779B97F4A7C15ull + 1) >> 32);
  }
  uint64_t current_seed() const override { return given_seed; }
  uint64_t seed() override { return set_current_seed(inner.seed()), given_seed; }
  void set_offset(uint64_t) override {}
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override {
    TORCH_CHECK(state.is_cpu(), "RNG state must be a torch.ByteTensor");
    inner.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return inner.unsafeGetGeneratorImpl()->get_state();
  }
  Generator* clone_impl() const override {
    auto* copy = new Generator(device_.index());
    copy->inner = inner.clone();
    return copy;
  }
};

const at::Generator& default_generator(DeviceIndex index) {
  static auto& all = *new std::vector<at::Generator>;
  std::lock_guard guard(mutex);
  while (all.size() < kDevices) all.push_back(at::make_generator<Generator>(all.size()));
  return all[index < 0 ? current : index];
}

// The CPU build's Python has no other way to reach the default generators.
bool new_generators_are_defaults = false;

// While it lives, a CPU kernel that was given no generator draws from the device's.
struct DrawingFrom {
  at::Generator host = at::detail::getDefaultCPUGenerator(), device;
  DrawingFrom(DeviceIndex index)
      : device(default_generator(index).get<Generator>()->inner) { swap(); }
  ~DrawingFrom() { swap(); }
  void swap() {
    auto state = host.get_state();
    host.set_state(device.get_state());
    device.set_state(state);
  }
};

// ---- Operators: show the CPU's kernel the same memory as CPU tensors ----

Tensor tensor_over(const Storage& storage, const Tensor& like, DispatchKey key) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      Storage(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(
      like.sizes(), like.strides(), like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor;
}

// Memory that a CPU kernel allocated, now said to be on `device`.
c10::DataPtr adopt(const Storage& host, Device device) {
  auto owner = std::make_shared<Storage>(host);
  return Allocation::of(host.mutable_data(), owner, host.nbytes(), device);
}

Storage adopted_storage(const Storage& host, Device device) {
  return Storage({}, host.nbytes(), adopt(host, device), &device_allocator, true);
}

using Names = const std::set<std::string>;
// These touch no element, so their CPU kernels take device tensors as they are.
Names kViews{"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex",
             "resize_", "set_", "is_set_to"};
Names kTakeHostTensors{"copy_", "_ctc_loss", "_ctc_loss_backward", "_pack_padded_sequence"};
// The host needs a value, or a shape that depends on values.
Names kSynchronizing{"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2",
                     "unique_dim", "unique_consecutive", "bincount"};

class Call {
 public:
  Call(const c10::OperatorHandle& op, std::string name, torch::jit::Stack& stack)
      : op_(op), name_(name), stack_(stack),
        first_(stack.size() - op.schema().arguments().size()) {}

  void run() {
    synchronizes_ = kSynchronizing.count(name_) ||
                    (name_ == "repeat_interleave" && stack_[first_ + 1].isNone());
    Tensor late_target = name_ == "copy_" ? start_copy() : Tensor();
    size_t place = first_;
    for (const auto& argument : op_.schema().arguments()) to_host(stack_[place++], argument);
    TORCH_CHECK(stray_.empty(), "Expected all tensors to be on the same device, but got ", stray_,
                " on cpu, different from other tensors on cuda, in ", name_);
    if (!device_) device_ = Device(kCuda, current);
    if (synchronizes_) synchronize(name_.c_str());

    c10::impl::ExcludeDispatchKeyGuard kernel_only(
        c10::autograd_dispatch_keyset_with_ADInplaceOrView | c10::autocast_dispatch_keyset |
        c10::DispatchKeySet({DispatchKey::Python, DispatchKey::PythonTLSSnapshot}));
    std::optional<DrawingFrom> drawing;
    if (!has_generator_ && op_.hasTag(at::Tag::nondeterministic_seeded))
      drawing.emplace(device_->index());
    op_.callBoxed(stack_);
    if (late_target.defined()) {
      std::lock_guard guard(mutex);
      unfinished_copies.emplace_back(late_target, late_target.clone());
      std::memset(late_target.data_ptr(), kPoison, late_target.nbytes());
    }
    follow_resizing();
    for (place = first_; place < stack_.size(); place++)
      map_tensors(stack_[place], [&](const Tensor& tensor) { return to_device(tensor); });
  }

 private:
  struct Twins { Tensor device, host; bool written; };

  // Returns the target if the host may not read it before it has synchronized.
  Tensor start_copy() {
    Tensor to = copy_target_ = stack_[first_].toTensor(), from = stack_[first_ + 1].toTensor();
    const bool blocking = !stack_[first_ + 2].toBool();
    if (to.is_cuda() == from.is_cuda() || !to.numel()) return {};
    if (to.is_cuda()) {
      if (blocking) synchronize("blocking copy to the device");
      else if (is_pinned(from.data_ptr())) finish_copies();
      return {};
    }
    if (!blocking && is_pinned(to.data_ptr()) && to.is_contiguous() && to.dtype() == from.dtype())
      return to;
    synchronize("copy to the host");
    return {};
  }

  template <class Function>
  static void map_tensors(IValue& value, Function function) {
    if (value.isTensor()) {
      value = function(value.toTensor());
    } else if (value.isTensorList()) {
      c10::List<Tensor> list;
      for (const Tensor& tensor : value.toTensorVector()) list.push_back(function(tensor));
      value = list;
    } else if (value.isOptionalTensorList()) {
      c10::List<std::optional<Tensor>> list;
      for (auto& tensor : value.toOptionalTensorVector())
        list.push_back(tensor ? std::optional(function(*tensor)) : tensor);
      value = list;
    }
  }

  void to_host(IValue& value, const c10::Argument& argument) {
    if (value.isDevice() && value.toDevice().is_cuda()) {
      device_ = value.toDevice().has_index() ? value.toDevice() : Device(kCuda, current);
      value = Device(at::kCPU);
    } else if (value.isGenerator() && value.toGenerator().defined()) {
      auto* generator = dynamic_cast<Generator*>(value.toGenerator().unsafeGetGeneratorImpl());
      TORCH_CHECK(generator, "Expected a 'cuda' device type for generator but found 'cpu'");
      value = generator->inner;
      has_generator_ = true;
    }
    const bool listed = !value.isTensor(), index = listed && argument.name() == "indices";
    const bool written = argument.alias_info() && argument.alias_info()->isWrite();
    map_tensors(value, [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      if (index && (tensor.scalar_type() == at::kBool || !tensor.is_cuda())) synchronizes_ = true;
      if (tensor.is_cuda()) return host_twin(tensor, written);
      // A kernel takes a host scalar by value, except in the lists of a fused optimizer.
      const bool by_value = !tensor.dim() && !written && !(listed && name_.starts_with("_fused"));
      if (!by_value && !index && argument.name() != "scalars" && !kTakeHostTensors.count(name_))
        stray_ = argument.name();
      return tensor;
    });
  }

  Tensor host_twin(const Tensor& tensor, bool written) {
    TORCH_CHECK(!device_ || *device_ == tensor.device() || name_ == "copy_",
                "Expected all tensors to be on the same device, but found ", *device_, " and ",
                tensor.device(), " in ", name_);
    device_ = tensor.device();
    const Storage& storage = tensor.storage();
    TORCH_CHECK(!tensor.numel() || storage.nbytes(),
                "CUDA error: an illegal memory access (freed storage) in ", name_);
    // Kernels check for overlap, so what shares a storage or is one tensor must stay so.
    auto [shared, is_new_storage] = storages_.try_emplace(storage.unsafeGetStorageImpl());
    if (is_new_storage) {
      c10::DataPtr data(storage.mutable_data(), Device(at::kCPU));
      shared->second = {storage, Storage({}, storage.nbytes(), std::move(data),
                                         c10::GetAllocator(at::kCPU), storage.resizable())};
    }
    auto [twins, is_new] = twins_.try_emplace(tensor.unsafeGetTensorImpl());
    if (is_new)
      twins->second = {tensor, tensor_over(shared->second.second, tensor, DispatchKey::CPU), false};
    twins->second.written |= written;
    return twins->second.host;
  }

  // A kernel may resize its `out`, or point it at other memory.
  void follow_resizing() {
    for (auto& [_, storages] : storages_) {
      auto& [ours, host] = storages;
      if (ours.data() == host.data()) continue;
      ours.set_data_ptr_noswap(adopt(host, ours.device()));
      ours.set_nbytes(host.nbytes());
    }
    for (auto& [impl, twins] : twins_) {
      auto& [ours, host, written] = twins;
      if (!written) continue;
      if (!host.storage().is_alias_of(storages_[ours.storage().unsafeGetStorageImpl()].second))
        impl->set_storage_keep_dtype(adopted_storage(host.storage(), ours.device()));
      if (ours.sizes() != host.sizes() || ours.strides() != host.strides() ||
          ours.storage_offset() != host.storage_offset())
        impl->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

  Tensor to_device(const Tensor& result) {
    if (!result.defined() || result.is_same(copy_target_)) return result;
    for (auto& [_, twins] : twins_)
      if (twins.host.is_same(result)) return twins.device;
    TORCH_CHECK(result.layout() == at::kStrided, "The simulated GPU has no sparse tensors.");
    const Storage& storage = result.storage();
    for (auto& [_, storages] : storages_)
      if (storages.second.is_alias_of(storage))
        return tensor_over(storages.first, result, DispatchKey::CUDA);
    if (name_.starts_with("empty") && storage.nbytes())
      std::memset(storage.mutable_data(), kPoison, storage.nbytes());
    return tensor_over(adopted_storage(storage, *device_), result, DispatchKey::CUDA);
  }

  const c10::OperatorHandle& op_;
  const std::string name_;
  torch::jit::Stack& stack_;
  const size_t first_;
  std::optional<Device> device_;
  std::string stray_;  // An argument that is on the CPU, and may not be.
  bool synchronizes_ = false, has_generator_ = false;
  Tensor copy_target_;
  std::map<c10::StorageImpl*, std::pair<Storage, Storage>> storages_;  // (device, host)
  std::map<c10::TensorImpl*, Twins> twins_;
};

void run_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::string& qualified = op.schema().name();
  const std::string name = qualified.substr(qualified.find("::") + 2);
  const size_t count = op.schema().arguments().size();
  if (name == "record_stream") return torch::jit::drop(*stack, count);
  if (name == "histc" && !(*stack)[stack->size() - count].toTensor().is_floating_point()) {
    // Only CUDA's kernel takes integers.
    Tensor integers = (*stack)[stack->size() - count].toTensor();
    (*stack)[stack->size() - count] = integers.to(at::kDouble);
    Call(op, name, *stack).run();
    stack->back() = stack->back().toTensor().to(integers.dtype());
    return;
  }
  if (!kViews.count(name)) return Call(op, name, *stack).run();
  c10::OptionalDeviceGuard guard((*stack)[stack->size() - count].toTensor().device());
  op.callBoxedForDispatchKey(DispatchKey::CPU, *stack);
}

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex current_device() const override { return current; }
  DeviceIndex getCurrentDevice() const override { return current; }
  DeviceIndex deviceCount() const override { return kDevices; }
  int getNumGPUs() const override { return kDevices; }
  bool isPinnedPtr(const void* data) const override { return ::is_pinned(data); }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
  Device getDeviceFromPtr(void*) const override { return {kCuda, current}; }
  const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(index);
  }
  Generator getNewGenerator(DeviceIndex index) const override {
    if (new_generators_are_defaults) return default_generator(index);
    return make_generator<::Generator>(index < 0 ? current : index);
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" {

void install() {
  static Guard guard;
  c10::impl::registerDeviceGuard(kCuda, &guard);
  c10::SetAllocator(kCuda, &device_allocator);
  auto kernel = [] { return torch::CppFunction::makeFromBoxedFunction<&run_operator>(); };
  auto library = [](const char* name) {
    return new torch::Library(torch::Library::IMPL, name, DispatchKey::CUDA, __FILE__, __LINE__);
  };
  library("_")->fallback(kernel());

  // A composite kernel would win over the fallback, so each CPU kernel is registered by name too.
  Names choose_a_backend{"aten::copy_", "aten::convolution", "aten::convolution_backward"};
  auto* aten = library("aten");
  for (auto& name : c10::Dispatcher::singleton().getAllOpNames()) {
    auto op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(DispatchKey::CUDA))
      continue;
    if (op->hasKernelForDispatchKey(DispatchKey::CPU) || choose_a_backend.count(toString(name)))
      aten->impl(toString(name).c_str(), kernel());
  }
}

void resize_storage(c10::StorageImpl* storage, size_t size) {
  auto data = allocate_on(storage->device(), size);
  if (size && storage->nbytes())
    std::memcpy(data.get(), storage->data(), std::min(size, storage->nbytes()));
  storage->set_data_ptr_noswap(std::move(data));
  storage->set_nbytes(size);
}

// A negative index only asks.
int exchange_device(int index) { return index < 0 ? current : std::exchange(current, index); }
void pin(const void* data, size_t size) { set_pinned(data, size); }
void hand_out_default_generators(bool on) { new_generators_are_defaults = on; }
void set_busy(bool on) { busy = on; }
void set_on_sync(void (*callback)(const char*)) { on_sync = callback; }
}
