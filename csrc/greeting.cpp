#include "greeting.h"

namespace spectre {
namespace {

constexpr std::size_t kGreetingBytes = 64;
constexpr std::size_t kMechanismOffset = 12, kMechanismBytes = 20;
// The signature and major version, after which a listener sends its whole greeting.
constexpr std::string_view kOpening("\xff\0\0\0\0\0\0\0\1\x7f\3", 11);
constexpr int kFarewellMilliseconds = 100;

void write(zmq::Socket& socket, std::string_view connection, std::string_view bytes) {
  if (socket.send(connection, /*more=*/true) == zmq::SendResult::kSent) socket.send(bytes);
}

}  // namespace

GreetingProbe::Verdict GreetingProbe::advance(zmq::Socket& socket) {
  zmq::Frame connection, data;
  while (socket.receive(connection) && socket.receive(data)) {
    // A STREAM socket marks both the start and the end of a connection with an empty frame.
    if (data.bytes().empty()) {
      if (opened_) return heard_.empty() ? Verdict::kNobody : Verdict::kGarbled;
      opened_ = true;
    } else if (heard_.empty()) {
      if (data.bytes().front() != kOpening.front()) return Verdict::kGarbled;
      write(socket, connection.bytes(), kOpening);
    }
    heard_ += data.bytes();
    if (heard_.size() < kGreetingBytes) continue;
    const std::string theirs = heard_.substr(kMechanismOffset, kMechanismBytes).c_str();
    if (theirs == mechanism_) return Verdict::kSameMechanism;
    if (theirs != "NULL" && theirs != "CURVE") return Verdict::kGarbled;
    // Finish our greeting, so that the listener counts the failure too.
    std::string rest = "\1" + mechanism_;
    rest.resize(kGreetingBytes - kOpening.size());
    write(socket, connection.bytes(), rest);
    socket.set(zmq::kLinger, kFarewellMilliseconds);
    return Verdict::kOtherMechanism;
  }
  return Verdict::kPending;
}

}  // namespace spectre
