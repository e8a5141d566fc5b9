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
// Between nodes, one rank of each other node is the owner's forwarder. The owner sends it a parcel
// of what its node needs of the stage, and the node's ranks serve that mirror. A forwarder signals
// `posted` only when its mirrors have arrived too, and takes `served` for them too. It then sends
// the node's replies back.
//
// A network wants large steps, for which a stage could not hold a reply from every rank. So there
// an op may serve a step in several turns, and add up each turn's replies. Elsewhere a step is one.
#pragma once

#include "csrc/protocol/parcels.h"

namespace jax_ep {

// An op has a type Shared, a constant kHasRing, and these members, which the whole team calls:
//   steps(channel)               the same on all ranks; at least 1 on channel 0
//   fingerprint(local)           the plan's, or null
//   post(channel, shared, step)  false on a thread that has reported a fault
//   serve(channel, shared, step, turn)
//   after_serving(channel, shared)  local work that overlaps the last wait
//   collect(channel, shared, step)
//   fill_nan(team, local)        overwrites all outputs of a failed call
// and, between nodes:
//   freight()
//   pack(channel, shared, step, node, outbox)  just after `post`; returns the number of items
//   turns()                                    of a step
//   add_replies(channel, shared, step, turn)   for the rank's own stage and its mirrors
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
      must_fill = entry == Channel::Entry::kBusy || channel.leave(steps * turns(channel));
    }
    if (must_fill) fill_nan(team, channel.local);
  }

  EP_TRACED void fill_nan(Team team, int local) const { op.fill_nan(team, local); }

  EP_DEVICE int turns(const Channel& channel) const {
    return channel.between_nodes() ? op.turns() : 1;
  }

  // Each wait is for a signal that peers gave at least a phase of work earlier, so it seldom
  // blocks.
  EP_DEVICE void run(const Channel& channel, typename Op::Shared& shared, int steps) const {
    const bool hop = channel.between_nodes();
    const Parcels parcels(channel, op.freight());
    const auto due = [&](int step) { return 0 <= step && step < steps; };
    for (int round = 0; round < steps + 2; ++round) {
      if (const int step = round; due(step)) {
        if (channel.team.any(!op.post(channel, shared, step))) return;
        if (hop) {
          parcels.send(step, [&](int node, char* outbox) {
            return op.pack(channel, shared, step, node, outbox);
          });
        } else {
          channel.signal(step, step - 2);
        }
      }
      if (const int step = round - 1; due(step)) {
        if (hop && !parcels.receive(step)) return;
        if (!serve(channel, shared, step)) return;
        if (hop) parcels.reply(step);
        // While steps remain to be posted, the next one's signal takes this along, and saves a
        // fence.
        if (!hop && !due(step + 2)) channel.signal(-1, step);
      }
      if (round == steps) op.after_serving(channel, shared);
      if (const int step = round - 2; due(step)) {
        if (!(hop ? parcels.await_replies(step) : channel.wait(&Mailbox::served, step))) return;
        op.collect(channel, shared, step);
        channel.team.sync();
      }
    }
  }

  // Between nodes, it returns when the whole node has served the step. `posted` then also says that
  // the replies of kStages turns ago have been added up, so that their place is free.
  EP_DEVICE bool serve(const Channel& channel, typename Op::Shared& shared, int step) const {
    const bool hop = channel.between_nodes();
    const int count = turns(channel), first = step * count;
    if (hop) channel.signal(first, -1);
    EP_NO_UNROLL
    for (int turn = 0; turn < count + hop; ++turn) {
      if (turn < count) {
        if (!channel.wait(&Mailbox::posted, first + turn)) return false;
        op.serve(channel, shared, step, turn);
        channel.team.sync();
        if (hop) channel.signal(turn + 1 < count ? first + turn + 1 : -1, first + turn);
      }
      if (hop && turn > 0) {
        if (!channel.wait(&Mailbox::served, first + turn - 1)) return false;
        op.add_replies(channel, shared, step, turn - 1);
        channel.team.sync();
      }
    }
    return true;
  }
};

// The members of an op whose replies a forwarder sends back as they are.
struct OneTurn {
  static constexpr bool kHasRing = false;

  EP_DEVICE int turns() const { return 1; }
  template <class Shared>
  EP_DEVICE void add_replies(const Channel&, Shared&, int, int) const {}
};

// And of one whose servers only copy, and do not reply.
struct OneWay : OneTurn {
  template <class Shared>
  EP_DEVICE void collect(const Channel&, Shared&, int) const {}
};

template <class Op>
void launch_exchange(const Comm& comm, const Signature& signature, const Op& op, Stream stream) {
  launch(Exchange<Op>{comm, signature, op}, comm.local_ranks * comm.layout.blocks(), stream);
}

// A short call of a long kernel spends much of its time on fetching instructions. So an op whose
// latency matters has a lean build, with the code for common calls alone.
template <template <bool kLean> class Op, class... Members>
void launch_either(bool lean, const Comm& comm, const Signature& signature, Stream stream,
                   const Members&... members) {
  if (lean) return launch_exchange(comm, signature, Op<true>{members...}, stream);
  launch_exchange(comm, signature, Op<false>{members...}, stream);
}

}  // namespace jax_ep
