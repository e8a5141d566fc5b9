// The custom call targets. jax_ep/_exchange/backends/cuda.py is the other side.
#include "xla_ffi/handlers.h"

#include <mutex>

#include "xla_ffi/frame.h"
#include "xla_ffi/registry.h"

namespace jax_ep {
namespace {

constexpr int kRouteArrays = 3;

struct Routed {
  Shape shape;
  Routes routes;
};

Routed take_routes(Frame& frame, const Comm& comm) {
  const Buffer ranks = frame.operand(), rows = frame.operand(), bounds = frame.operand();
  return {frame.shape(rows, comm.layout.ranks),
          {ranks.data<int32_t>(), rows.data<int32_t>(), bounds.data<int32_t>()}};
}

PlanCall take_plan(Frame& frame, const Buffer& ids) {
  const auto words = [&] { return frame.result().data<int32_t>(); };
  return {.ids = ids.data<int32_t>(),
          .rank = frame.flag("has_rank") ? frame.operand().data<int32_t>() : nullptr,
          .counts = words(),
          .sizes = words(),
          .kept = frame.result().data<bool>(),
          .dropped = words(),
          .routes = {words(), words(), words()}};
}

// Takes all operands but the last `others`, and their results.
DispatchCall take_arrays(Frame& frame, int others) {
  DispatchCall call{};
  Cast& cast = call.cast;
  cast.quantize = frame.flag("quantize");
  cast.dequantize = frame.flag("dequantize");
  cast.powers_of_two = frame.flag("power_of_two");
  if (cast.any()) {
    const Buffer from = frame.operand(), to = frame.result();
    cast.dtype = (cast.quantize ? from : to).dtype();
    cast.from = from.payload();
    cast.to = to.payload();
    call.arrays[call.count++] = {cast.from, cast.to, DType::kE4M3, from.columns(), false};
    call.arrays[call.count++] = {cast.quantize ? nullptr : frame.operand().payload(),
                                 cast.dequantize ? nullptr : frame.result().payload(), DType::kF32,
                                 ceil_div(from.columns(), kScaleBlock), false};
  }
  // A bit for each operand, from the last back.
  const int64_t per_slot_bits = frame["per_slot"];
  while (frame.operands_left() > others) {
    if (call.count == kMaxArrays) throw std::invalid_argument("too many arrays in one dispatch");
    const Buffer from = frame.operand();
    const bool per_slot = per_slot_bits >> (frame.operands_left() - others) & 1;
    call.arrays[call.count++] = {from.payload(), frame.result().payload(), from.dtype(),
                                 per_slot ? 1 : from.columns(), per_slot};
  }
  return call;
}

void run_plan(Frame& frame, const Comm& comm, Stream stream) {
  const Buffer ids = frame.operand();
  const PlanCall call = take_plan(frame, ids);
  const Buffer scratch = frame.result();
  plan(comm, frame.shape(ids, comm.layout.ranks), call, scratch.data<int32_t>(), scratch.columns(),
       stream);
}

void run_dispatch(Frame& frame, const Comm& comm, Stream stream) {
  const DispatchCall call = take_arrays(frame, kRouteArrays);
  const auto [shape, routes] = take_routes(frame, comm);
  dispatch(comm, shape, routes, call, stream);
}

void run_plan_dispatch(Frame& frame, const Comm& comm, Stream stream) {
  const DispatchCall call = take_arrays(frame, 1 + frame.flag("has_rank"));
  const Buffer ids = frame.operand();
  plan_and_dispatch(comm, frame.shape(ids, comm.layout.ranks), take_plan(frame, ids), call, stream);
}

void run_combine(Frame& frame, const Comm& comm, Stream stream) {
  const Buffer rows = frame.operand();
  const bool weighted = frame.operands_left() > kRouteArrays;
  const CombineCall call{.rows = rows.payload(),
                         .weights = weighted ? frame.operand().data<float>() : nullptr,
                         .out = frame.result().payload(),
                         .dtype = rows.dtype(),
                         .hidden = rows.columns(),
                         .weighted = weighted,
                         .precise = frame.flag("precise")};
  const auto [shape, routes] = take_routes(frame, comm);
  combine(comm, shape, routes, call, stream);
}

template <bool kRows, bool kDots>
void run_backward(Frame& frame, const Comm& comm, Stream stream) {
  const Buffer x = frame.operand();
  BackwardCall call{};
  call.x = x.payload();
  call.dtype = x.dtype();
  call.hidden = x.columns();
  call.with_rows = kRows;
  call.with_dots = kDots;
  if (kDots) call.rows = frame.operand().payload();
  if (kRows) call.weights = frame.operand().data<float>();
  if (kRows) call.scaled = frame.result().payload();
  if (kDots) call.dots = frame.result().data<float>();
  const auto [shape, routes] = take_routes(frame, comm);
  backward(comm, shape, routes, call, stream);
}

template <class F>
ffi::Error guarded(F f) {
  try {
    f();
    return ffi::Error::Success();
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(error.what());
  } catch (const std::exception& error) {
    return {ffi::ErrorCode::kFailedPrecondition, error.what()};
  }
}

template <ffi::ExecutionStage kStage>
auto binding() {
  return ffi::Ffi::Bind<kStage>().RemainingArgs().RemainingRets().Attrs();
}

template <auto kRun>
ffi::Error enqueue(ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes, int32_t ordinal, Stream stream) {
  return guarded([&] {
    Frame frame(operands, results, attributes);
    if (attributes.contains("after_meeting")) frame.operand();
    with_comm(frame["group"], ordinal, [&](const Comm& comm) { kRun(frame, comm, stream); });
  });
}

ffi::Error check(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary attributes,
                 ffi::RunId run) {
  return guarded([&] { check_group(attribute(attributes, "group"), run.run_id); });
}

#ifdef JAX_EP_HOST
std::mutex& stream_of(int ordinal) {
  static std::mutex streams[64];
  return streams[ordinal % 64];
}
#endif

template <bool kCaptured, class Binding, class F>
auto handler(Binding binding, F f) {
  if (!kCaptured) return std::move(binding).To(f).release();
  return std::move(binding).To(f, {ffi::Traits::kCmdBufferCompatible}).release();
}

template <bool kCaptured>
XLA_FFI_Error* prepare(XLA_FFI_CallFrame* frame) {
  static const auto* instance =
      handler<kCaptured>(binding<ffi::ExecutionStage::kPrepare>().Ctx<ffi::RunId>(), check);
  return instance->Call(frame);
}

template <auto kRun, bool kCaptured>
XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame) {
  const auto common = [] {
    return binding<ffi::ExecutionStage::kExecute>().Ctx<ffi::DeviceOrdinal>();
  };
#ifdef JAX_EP_HOST
  // XLA's CPU runtime has no streams, and no prepare stage.
  static const auto* instance = handler<kCaptured>(
      common().template Ctx<ffi::RunId>(),
      [](auto operands, auto results, auto attributes, int32_t ordinal, ffi::RunId run) {
        // As on a stream, a device runs one call at a time. ordering.py sees to their order.
        const std::lock_guard lock(stream_of(ordinal));
        const ffi::Error error = check(operands, results, attributes, run);
        return error.failure() ? error
                               : enqueue<kRun>(operands, results, attributes, ordinal, nullptr);
      });
#else
  static const auto* instance =
      handler<kCaptured>(common().template Ctx<ffi::PlatformStream<Stream>>(), enqueue<kRun>);
#endif
  return instance->Call(frame);
}

ffi::Error attend(ffi::Dictionary attributes, int32_t ordinal, ffi::RunId run, Stream stream) {
  return guarded([&] { meet(attribute(attributes, "group"), ordinal, run.run_id, stream); });
}

XLA_FFI_Error* execute_meeting(XLA_FFI_CallFrame* frame) {
  const auto common = [] {
    return binding<ffi::ExecutionStage::kExecute>().Ctx<ffi::DeviceOrdinal>().Ctx<ffi::RunId>();
  };
#ifdef JAX_EP_HOST
  static const auto* instance =
      handler<false>(common(), [](auto, auto, auto attributes, int32_t ordinal, ffi::RunId run) {
        return attend(attributes, ordinal, run, nullptr);
      });
#else
  static const auto* instance =
      handler<false>(common().Ctx<ffi::PlatformStream<Stream>>(),
                     [](auto, auto, auto... others) { return attend(others...); });
#endif
  return instance->Call(frame);
}

template <auto kRun>
void add(std::map<std::string, Target>& targets, const std::string& op) {
  targets[kTargetPrefix + op] = {prepare<true>, execute<kRun, true>};
  targets[kTargetPrefix + op + "_uncaptured"] = {prepare<false>, execute<kRun, false>};
}

}  // namespace

std::map<std::string, Target> targets() {
  std::map<std::string, Target> all;
  add<run_plan>(all, "plan");
  add<run_dispatch>(all, "dispatch");
  add<run_plan_dispatch>(all, "plan_dispatch");
  add<run_combine>(all, "combine");
  add<run_backward<true, false>>(all, "scaled");
  add<run_backward<false, true>>(all, "dots");
  add<run_backward<true, true>>(all, "combine_vjp");
  for (const char* name : {"meeting", "meeting_uncaptured"}) {
    all[std::string(kTargetPrefix) + name] = {prepare<false>, execute_meeting};
  }
  return all;
}

}  // namespace jax_ep
