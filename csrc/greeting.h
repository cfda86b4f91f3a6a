// Learns whether a listener speaks ZMTP (ZeroMQ RFC 37), and with which security mechanism.
//
// When mechanisms differ, whichever side notices first hangs up with its own greeting unfinished, and
// the other cannot tell that from a tunnel with nobody behind it. So we ask, and withhold ours meanwhile.
// A ZMTP listener speaks first, so any other server is sent nothing that it would log.
#pragma once

#include "libzmq.h"

namespace spectre {

class GreetingProbe {
 public:
  enum class Verdict { kPending, kNobody, kGarbled, kSameMechanism, kOtherMechanism };

  explicit GreetingProbe(bool curve) : mechanism_(curve ? "CURVE" : "NULL") {}

  // `socket` is a STREAM socket with one connection.
  Verdict advance(zmq::Socket& socket);

 private:
  std::string mechanism_;
  std::string heard_;
  bool opened_ = false;
};

}  // namespace spectre
