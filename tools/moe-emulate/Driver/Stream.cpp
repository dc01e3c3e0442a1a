// Driver calls for streams and events. Work is done by the time it is enqueued,
// so they mostly check handles and keep the trace.

#include "Driver/Device.h"

using namespace moe::emulator;

MOE_DRIVER_CALL cuStreamCreate(void **stream, unsigned flags) {
  constexpr unsigned nonBlocking = 1;
  return serve(Needs::Context, [&](Device &device) {
    if (flags & ~nonBlocking)
      fail(Status::InvalidValue, "unknown flags ", Hex{flags});
    required(stream) = device.context.streams.add({.isBlocking = !flags});
  });
}

MOE_DRIVER_CALL cuStreamDestroy_v2(void *stream) {
  return serve(Needs::Context,
               [&](Device &device) { device.context.streams.remove(stream); });
}

MOE_DRIVER_CALL cuStreamQuery(void *stream) {
  return serve(Needs::Context, [&](Device &device) {
    device.synchronize(device.getStream(stream));
  });
}

MOE_DRIVER_CALL cuStreamSynchronize(void *stream) {
  return serve(Needs::Context, [&](Device &device) {
    device.synchronize(device.getStream(stream));
    device.trace("sync stream");
  });
}

MOE_DRIVER_CALL cuStreamWaitEvent(void *stream, void *event, unsigned flags) {
  return serve(Needs::Context, [&](Device &device) {
    if (device.getStream(stream).capture)
      fail(Status::NotSupported, "a capture cannot span streams here");
    device.context.events.get(event);
  });
}

MOE_DRIVER_CALL cuEventCreate(void **event, unsigned flags) {
  constexpr unsigned disableTiming = 2;
  return serve(Needs::Context, [&](Device &device) {
    required(event) = device.context.events.add({!(flags & disableTiming)});
  });
}

MOE_DRIVER_CALL cuEventDestroy_v2(void *event) {
  return serve(Needs::Context,
               [&](Device &device) { device.context.events.remove(event); });
}

MOE_DRIVER_CALL cuEventRecord(void *event, void *stream) {
  return serve(Needs::Context, [&](Device &device) {
    Stream &on = device.getStream(stream);
    on.running.clear();
    // In a capture an event only marks a dependency.
    device.context.events.get(event).time =
        on.capture ? std::nullopt
                   : std::optional(std::chrono::steady_clock::now());
  });
}

MOE_DRIVER_CALL cuEventQuery(void *event) {
  return serve(Needs::Context,
               [&](Device &device) { device.context.events.get(event); });
}

MOE_DRIVER_CALL cuEventSynchronize(void *event) {
  return serve(Needs::Context, [&](Device &device) {
    device.context.events.get(event);
    device.trace("sync event");
  });
}

/// Gives the time that the host spent emulating, which says nothing of a GPU.
MOE_DRIVER_CALL cuEventElapsedTime_v2(float *milliseconds, void *start,
                                      void *end) {
  return serve(Needs::Context, [&](Device &device) {
    auto getTime = [&](void *handle) {
      const Event &event = device.context.events.get(handle);
      if (!event.isTimed || !event.time)
        fail(Status::InvalidHandle, "the event has recorded no time");
      return *event.time;
    };
    std::chrono::duration<float, std::milli> elapsed =
        getTime(end) - getTime(start);
    required(milliseconds) = elapsed.count();
  });
}

MOE_DRIVER_CALL cuEventElapsedTime(float *milliseconds, void *start,
                                   void *end) {
  return cuEventElapsedTime_v2(milliseconds, start, end);
}
