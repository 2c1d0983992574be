// Walks a run of receivers as groups of whole samples, and each group as tiles of edges. Masked
// nodes, and nodes with no one to talk to, are left out, so they cost nothing.
#pragma once

#include "cpu/stage.h"

namespace pyrep::PYREP_ISA {

constexpr int64_t kNodeTile = 96;

class Graph {
 public:
  // The group's nodes, as rows. Those in [first_receiver, end_receiver) belong to this run. The
  // others share a sample with them, and only send.
  int64_t size = 0, first_receiver = 0, end_receiver = 0;
  int64_t* nodes;  // each row's index in the batch
  // The tile's edges: the rows at their two ends, and their indices among all edges.
  int64_t receivers[kEdgeTile], senders[kEdgeTile], edges[kEdgeTile];

  static int64_t capacity(const EdgeMessages& op) { return smaller(op.batch * op.slots, larger(kNodeTile, op.slots)); }

  Graph(const EdgeMessages& op, Arena& own)
      : nodes(own.take<int64_t>(capacity(op))), op_(op), peers_(own.take<Span>(capacity(op))) {}

  int64_t receiver_count() const { return end_receiver - first_receiver; }
  int64_t sender_count(int64_t row) const { return peers_[row].end - peers_[row].begin - op_.pairs; }

  // Calls skip(node) for each receiver in [begin, end) that has no edges, and visit() per group.
  template <class Skip, class Visit>
  void for_each_group(int64_t begin, int64_t end, Skip skip, Visit visit) {
    if (begin == end) return;
    size = first_receiver = end_receiver = 0;
    for (int64_t start = begin - begin % op_.slots; start < end; start += op_.slots) {
      int64_t present = op_.slots;
      if (op_.mask)
        for (int64_t node = start; node < start + op_.slots; ++node) present -= !op_.mask[node];
      if (op_.pairs && present < 2) present = 0;
      if (size + present > capacity(op_)) {
        if (receiver_count()) visit();
        size = first_receiver = end_receiver = 0;
      }
      const Span peers{size, size + present};
      for (int64_t node = start; node < start + op_.slots; ++node) {
        if (size < peers.end && (!op_.mask || op_.mask[node])) {
          nodes[size] = node;
          peers_[size++] = peers;
          if (node < begin) first_receiver = size;
          if (node < end) end_receiver = size;
        } else if (node >= begin && node < end) {
          skip(node);
        }
      }
    }
    if (receiver_count()) visit();
  }

  // Calls visit(count) for each tile of the group's edges. Tiles are about equal in size.
  template <class Visit>
  void for_each_tile(int64_t multiple, Visit visit) {
    int64_t total = 0;
    for (int64_t row = first_receiver; row < end_receiver; ++row) total += sender_count(row);
    const int64_t tile = round_up(ceil_div(total, ceil_div(total, kEdgeTile)), multiple);
    int count = 0;
    for (int64_t row = first_receiver; row < end_receiver; ++row) {
      int64_t edge = nodes[row] * (op_.slots - op_.pairs);
      for (int64_t sender = peers_[row].begin; sender < peers_[row].end; ++sender) {
        if (op_.pairs && sender == row) continue;
        receivers[count] = row;
        senders[count] = sender;
        edges[count] = edge++;
        if (++count < tile) continue;
        visit(count);
        count = 0;
      }
    }
    if (count) visit(count);
  }

 private:
  struct Span {
    int64_t begin, end;
  };

  const EdgeMessages& op_;
  Span* peers_;  // the rows of each row's sample
};

}  // namespace pyrep::PYREP_ISA
