// Traces a step, and writes the trace for Perfetto.

#include "Timeline.h"

#include "moe/Checkpoint/Files.h"

#include <chrono>

using namespace llvm;
using namespace moe;

Expected<Timeline> moe::recordTimeline(const Layer &layer,
                                       const Bindings &bindings,
                                       ExecutionOptions options) {
  options.graph = false;
  auto execution = Execution::prepare(layer, bindings, options);
  if (!execution)
    return execution.takeError();
  if (Error error = (*execution)->runAndWait())
    return error;
  if (Error error = layer.getTeam().agree())
    return error;

  using Clock = std::chrono::steady_clock;
  Clock::time_point origin = Clock::now();
  Timeline timeline(layer.getStep().functions.size());
  for (auto [function, events] : enumerate(timeline)) {
    std::chrono::duration<double, std::milli> start = Clock::now() - origin;
    if (Error error = (*execution)->trace(function).moveInto(events))
      return error;
    for (Event &event : events) {
      event.start += start.count();
      event.end += start.count();
    }
  }
  return timeline;
}

/// JSON objects, each after a comma.
static std::string listEvents(const Step &step, const Timeline &timeline,
                              int rank) {
  constexpr StringLiteral trackNames[] = {"kernels", "stream 0", "stream 1"};
  std::string text;
  raw_string_ostream out(text);
  auto add = [&](StringRef phase, int track, json::Object event) {
    event["ph"] = phase;
    // Perfetto takes thread numbers to be unique, and 0 to be the idle task.
    event["pid"] = rank * std::size(trackNames) + 1;
    event["tid"] = rank * std::size(trackNames) + 1 + track;
    out << ",\n" << json::Value(std::move(event));
  };
  auto name = [&](StringRef what, int track, std::string value) {
    add("M", track,
        json::Object{{"name", what}, {"args", json::Object{{"name", value}}}});
  };
  name("process_name", 0, formatv("rank {0}", rank));
  SmallSetVector<int, 4> tracks;
  for (auto [function, events] : zip_equal(step.functions, timeline))
    for (const Event &event : events) {
      if (tracks.insert(event.track))
        name("thread_name", event.track, trackNames[event.track].str());
      json::Object arguments{{"function", function.getName()}};
      if (event.track > 0)
        arguments["bytes"] = event.bytes;
      // Perfetto drops a slice that overlaps the last by a rounding error, so
      // times are multiples of an eighth of a microsecond, which are exact.
      auto toMicroseconds = [](double time) {
        return std::round(time * 8e3) / 8;
      };
      double start = toMicroseconds(event.start);
      add("X", event.track,
          json::Object{{"name", event.name},
                       {"ts", start},
                       {"dur", toMicroseconds(event.end) - start},
                       {"args", std::move(arguments)}});
    }
  return text;
}

Error moe::writeTimeline(const Layer &layer, const Timeline &timeline,
                         StringRef path) {
  Team &team = layer.getTeam();
  std::string events;
  if (Error error =
          team.gather(listEvents(layer.getStep(), timeline, team.getRank()),
                      [&](int, StringRef text) {
                        events += text;
                        return Error::success();
                      });
      error || !team.isRoot())
    return error;
  return writeWholeFile(path, [&](raw_ostream &out) {
    out << "{\"traceEvents\": [" << StringRef(events).drop_front() << "\n]}\n";
  });
}
