#pragma once

#include "bundle.hpp"

namespace srdeploy {

// Scores `upscaler` on the bundle's reference frames, with the protocol of `srdeploy validate`.
Verification verify_bundle(Upscaler& upscaler, const Bundle& bundle);

}  // namespace srdeploy
