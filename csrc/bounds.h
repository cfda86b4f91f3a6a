// Every limit of the transport, in one place.
#pragma once

#include <chrono>
#include <cstddef>

namespace spectre {

using Clock = std::chrono::steady_clock;  // CLOCK_MONOTONIC, like Python's time.monotonic().
using Duration = Clock::duration;
using Time = Clock::time_point;

struct Load {
  std::size_t messages = 0;
  std::size_t bytes = 0;
};

constexpr std::size_t kMiB = 1 << 20;
constexpr std::size_t kMaxMessageBytes = 8 * kMiB;
// libzmq ends the connection above this; up to it, we can drop and count the frame instead.
constexpr std::size_t kMaxFrameBytes = 2 * kMaxMessageBytes;
constexpr std::size_t kMaxPeers = 256;

// For each direction.
constexpr Load kPeerQueueLimit{4096, 32 * kMiB};
constexpr Load kTotalQueueLimit{65536, 256 * kMiB};
// State changes are never dropped, so new connections wait while this many are uncollected.
constexpr std::size_t kMaxStateEvents = 4096;

// libzmq counts messages only, so the send backlog is kept in our queue, which counts bytes too.
constexpr int kSendHighWater = 16;
// libzmq 4.3.5 aborts if a heartbeat falls due after a connection broke with its receive queue full,
// so that queue has no high-water mark. The I/O thread always drains it instead, and ends a connection
// once it has dropped this much from it without catching up.
constexpr Load kFloodLimit{16384, 128 * kMiB};
// Messages handled per socket or peer before the others get a turn.
constexpr int kBurst = 256;

constexpr int kMissedHeartbeats = 3;
constexpr std::chrono::milliseconds kReconnectDelay{100};
constexpr std::chrono::milliseconds kRefusedDelay{1000};
constexpr std::chrono::milliseconds kForeignDelay{2000};

}  // namespace spectre
