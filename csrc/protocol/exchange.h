// The one protocol of every op. A call is a series of steps, and a step has three phases:
//
//   post     the owner writes its stage                    then signals `posted` to all
//   serve    every rank reads that stage, and may reply    then signals `served` to the owner
//            into a part of it that is its alone
//   collect  the owner reads the replies                   and the stage is free again
//
// Each phase starts after all ranks' signals of the one before, even if there is nothing to move.
// A rank leaves a call only when all its stages are free and every signal meant for it has come,
// so calls of any kind can follow each other, and nothing is in flight between them.
//
// Between nodes, one rank of each other node is the owner's forwarder. The owner sends it what its
// node needs of the stage, and the node's ranks serve that mirror. A forwarder signals `posted`
// only when its mirrors have arrived too, and takes `served` for them too. It then adds up the
// node's replies and sends them back.
#pragma once

#include "csrc/protocol/remote_write.h"

namespace jax_ep {

// An op has a type Shared, a constant kHasRing, and these members, which the whole team calls:
//   steps(channel)               the same on all ranks; at least 1 on channel 0
//   fingerprint(local)           the plan's, or null
//   post(channel, shared, step)  false on a thread that has reported a fault
//   serve(channel, shared, step)
//   after_serving(channel, shared)  local work that overlaps the last wait
//   collect(channel, shared, step)
//   add_replies(channel, shared, step, owner)  a forwarder's work on a mirror that has been served
//   pack(channel, shared, step, write)         on one warp, just after `post`
//   posted_bytes()                             how far into a stage `pack` can reach
//   pack_replies(channel, step, write)         on one warp, after `add_replies`
//   fill_nan(team, local)        overwrites all outputs of a failed call
template <class Op>
struct Exchange {
  Comm comm;
  Signature signature;
  Op op;

  static constexpr bool kHasRing = Op::kHasRing;

  struct Shared {
    ChannelShared channel;
    typename Op::Shared op;
  };

  EP_DEVICE void operator()(Team team, Shared& shared) const {
    const Channel channel(comm, team, shared.channel);
    if (channel.index >= channel.channels()) return;
    bool must_fill = channel.index == 0;
    if (team.any(load_relaxed(comm.open))) {
      const Channel::Entry entry = channel.enter(signature, op.fingerprint(channel.local));
      const int steps = op.steps(channel);
      if (entry == Channel::Entry::kReady) run(channel, shared.op, steps);
      must_fill = entry == Channel::Entry::kBusy || channel.leave(steps);
    }
    if (must_fill) fill_nan(team, channel.local);
  }

  EP_TRACED void fill_nan(Team team, int local) const { op.fill_nan(team, local); }

  // Each wait is for a signal that peers gave at least a phase of work earlier, so it seldom
  // blocks.
  EP_DEVICE void run(const Channel& channel, typename Op::Shared& shared, int steps) const {
    const int hop = channel.between_nodes();
    const auto due = [&](int step) { return 0 <= step && step < steps; };
    for (int round = 0; round < steps + 2 + 2 * hop; ++round) {
      if (const int step = round; due(step)) {
        if (channel.team.any(!op.post(channel, shared, step))) return;
        if (hop) {
          RemoteWrite::send_all(channel, kForwarder, step,
                                [&](RemoteWrite& write) { op.pack(channel, shared, step, write); });
        }
      }
      if (const int step = round - hop; due(step)) {
        if (hop) {
          if (!channel.wait(&Mailbox::posted, step, kMirrored)) return;
          RemoteWrite::adopt_all(channel, step, op.posted_bytes());
        }
        channel.signal(step, step - 2);
      }
      if (const int step = round - 1 - hop; due(step)) {
        if (!channel.wait(&Mailbox::posted, step)) return;
        op.serve(channel, shared, step);
        channel.team.sync();
        // While steps remain to be posted, the next one's signal takes this along, and saves a
        // fence.
        if (!due(step + 2)) channel.signal(-1, step);
      }
      if (round == steps + hop) op.after_serving(channel, shared);
      if (const int step = round - 2 - hop; due(step)) {
        if (!channel.wait(&Mailbox::served, step)) return;
        if (hop) send_back(channel, shared, step);
      }
      if (const int step = round - 2 - 2 * hop; due(step)) {
        if (hop && !channel.wait(&Mailbox::served, step, kForwarder)) return;
        op.collect(channel, shared, step);
        channel.team.sync();
      }
    }
    // The last signals must not be lost if the process then exits.
    if (hop && steps > 0 && channel.team.thread() == 0) Wire::complete();
  }

  EP_DEVICE void send_back(const Channel& channel, typename Op::Shared& shared, int step) const {
    EP_NO_UNROLL
    for (int owner = 0; owner < channel.ranks(); ++owner) {
      if (!channel.is(owner, kMirrored)) continue;
      op.add_replies(channel, shared, step, owner);
      channel.team.sync();
    }
    RemoteWrite::send_all(channel, kMirrored, step,
                          [&](RemoteWrite& write) { op.pack_replies(channel, step, write); });
  }
};

// The members of an op whose servers only copy, and do not reply.
struct OneWay {
  static constexpr bool kHasRing = false;

  template <class Shared>
  EP_DEVICE void collect(const Channel&, Shared&, int) const {}
  template <class Shared>
  EP_DEVICE void add_replies(const Channel&, Shared&, int, int) const {}
  EP_DEVICE void pack_replies(const Channel&, int, RemoteWrite&) const {}
};

template <class Op>
void launch_exchange(const Comm& comm, const Signature& signature, const Op& op, Stream stream) {
  launch(Exchange<Op>{comm, signature, op}, comm.local_ranks * comm.layout.blocks(), stream);
}

}  // namespace jax_ep
