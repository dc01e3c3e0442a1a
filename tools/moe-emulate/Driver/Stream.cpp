// Driver calls for streams and events.

#include "Driver/Driver.h"

using namespace moe::emulator;

/// A priority is only a hint, so it changes nothing here.
MOE_DRIVER_CALL cuStreamCreateWithPriority(void **stream, unsigned flags,
                                           int priority) {
  constexpr unsigned nonBlocking = 1;
  return serve([&](Device &device) {
    if (flags & ~nonBlocking)
      fail(Status::InvalidValue, "unknown flags ", Hex{flags});
    required(stream) = device.context.streams.add({.isBlocking = !flags});
  });
}

MOE_DRIVER_CALL cuStreamCreate(void **stream, unsigned flags) {
  return cuStreamCreateWithPriority(stream, flags, 0);
}

MOE_DRIVER_CALL cuStreamDestroy_v2(void *stream) {
  return serve([&](Device &device) {
    device.getStream(stream);
    device.context.streams.remove(stream);
  });
}

MOE_DRIVER_CALL cuStreamQuery(void *stream) {
  return serve([&](Device &device) {
    device.query(device.getEnd(device.getStream(stream)));
  });
}

MOE_DRIVER_CALL cuStreamSynchronize(void *stream) {
  return serve([&](Device &device) {
    device.waitFor(device.getEnd(device.getStream(stream)));
    device.trace("sync stream");
  });
}

MOE_DRIVER_CALL cuStreamWaitEvent(void *stream, void *event, unsigned flags) {
  return serve([&](Device &device) {
    if (flags)
      fail(Status::NotSupported, "flags ", Hex{flags}, " are not emulated");
    Stream &on = device.getStream(stream);
    if (const std::optional<Mark> &mark = device.context.events.get(event).mark)
      device.enqueueWait(on, *mark);
  });
}

MOE_DRIVER_CALL cuEventCreate(void **event, unsigned flags) {
  constexpr unsigned disableTiming = 2;
  return serve([&](Device &device) {
    required(event) = device.context.events.add({!(flags & disableTiming)});
  });
}

MOE_DRIVER_CALL cuEventDestroy_v2(void *event) {
  return serve([&](Device &device) { device.context.events.remove(event); });
}

MOE_DRIVER_CALL cuEventRecord(void *handle, void *stream) {
  using std::chrono::steady_clock;
  return serve([&](Device &device) {
    Stream &on = device.getStream(stream);
    Event &event = device.context.events.get(handle);
    Work work;
    event.time = nullptr;
    // In a capture an event only marks a dependency.
    if (event.isTimed && !on.branch.capture) {
      event.time = std::make_shared<steady_clock::time_point>();
      work.run = [time = event.time](Effects &, RunningKernels &) {
        *time = steady_clock::now();
        return true;
      };
    }
    device.enqueue(on, std::move(work));
    event.mark = device.mark(on);
  });
}

/// What the host waits for if it waits for the event.
static Frontier getFrontier(Device &device, void *event) {
  Mark mark = device.context.events.get(event).mark.value_or(Mark());
  if (mark.capture) {
    if (std::shared_ptr<Capture> capture = mark.capture->lock())
      capture->invalidate(Status::CapturedEvent, "waiting for its event");
    fail(Status::CapturedEvent, "the event was last recorded in a capture");
  }
  device.checkNoCapture();
  return mark.frontier;
}

MOE_DRIVER_CALL cuEventQuery(void *event) {
  return serve(
      [&](Device &device) { device.query(getFrontier(device, event)); });
}

MOE_DRIVER_CALL cuEventSynchronize(void *event) {
  return serve([&](Device &device) {
    device.waitFor(getFrontier(device, event));
    device.trace("sync event");
  });
}

/// Gives the time that the host spent emulating, which says nothing of a GPU.
MOE_DRIVER_CALL cuEventElapsedTime_v2(float *milliseconds, void *start,
                                      void *end) {
  return serve([&](Device &device) {
    auto getTime = [&](void *handle) {
      auto time = device.context.events.get(handle).time;
      if (!time)
        fail(Status::InvalidHandle, "the event has recorded no time");
      device.query(getFrontier(device, handle));
      return *time;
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
