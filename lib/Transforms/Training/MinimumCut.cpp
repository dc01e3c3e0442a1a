// Edmonds and Karp's maximum flow. Node n is an edge from vertex 2n to 2n + 1.

#include "MinimumCut.h"

#include "llvm/ADT/STLExtras.h"

#include <vector>

using namespace llvm;

namespace {
class Network {
public:
  explicit Network(unsigned vertices) : incoming(vertices) {}

  void connect(unsigned from, unsigned to, int64_t capacity = INT64_MAX) {
    incoming[to].push_back(edges.size());
    edges.push_back({from, capacity});
    incoming[from].push_back(edges.size());
    edges.push_back({to, 0});
  }

  /// Fills the network, and tells for each vertex if it still reaches `sink`.
  std::vector<bool> saturate(unsigned source, unsigned sink) {
    while (true) {
      std::vector<bool> reaches(incoming.size());
      std::vector<size_t> onward(incoming.size());
      std::vector<unsigned> queue{sink};
      reaches[sink] = true;
      for (size_t i = 0; i < queue.size() && !reaches[source]; ++i)
        for (size_t number : incoming[queue[i]])
          if (Edge edge = edges[number]; edge.room > 0 && !reaches[edge.from]) {
            reaches[edge.from] = true;
            onward[edge.from] = number;
            queue.push_back(edge.from);
          }
      if (!reaches[source])
        return reaches;

      SmallVector<size_t> path;
      int64_t flow = INT64_MAX;
      for (unsigned at = source; at != sink; at = edges[path.back() ^ 1].from) {
        path.push_back(onward[at]);
        flow = std::min(flow, edges[path.back()].room);
      }
      for (size_t number : path) {
        edges[number].room -= flow;
        edges[number ^ 1].room += flow;
      }
    }
  }

private:
  /// Edge n ^ 1 is the reverse of edge n.
  struct Edge {
    unsigned from;
    int64_t room;
  };
  std::vector<Edge> edges;
  std::vector<SmallVector<size_t>> incoming;
};
} // namespace

SmallVector<unsigned> moe::findMinimumCut(ArrayRef<CutNode> nodes) {
  unsigned source = 2 * nodes.size(), sink = source + 1;
  Network network(sink + 1);
  for (auto [n, node] : enumerate(nodes)) {
    network.connect(2 * n, 2 * n + 1, node.cost);
    for (unsigned input : node.inputs)
      network.connect(2 * input + 1, 2 * n);
    if (node.isSource)
      network.connect(source, 2 * n);
    if (node.isSink)
      network.connect(2 * n + 1, sink);
  }
  std::vector<bool> reaches = network.saturate(source, sink);
  SmallVector<unsigned> cut;
  for (size_t n = 0; n < nodes.size(); ++n)
    if (reaches[2 * n + 1] && !reaches[2 * n])
      cut.push_back(n);
  return cut;
}
