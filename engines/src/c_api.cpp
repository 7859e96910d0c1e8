#include "srdeploy/srdeploy.h"
#include "srdeploy/srdeploy.hpp"

struct srdeploy_upscaler {
  srdeploy::Upscaler upscaler;
};

namespace {

thread_local std::string last_error;

template <class Call>
int guarded(Call call) {
  try {
    return call();
  } catch (const std::exception& error) {
    last_error = error.what();
    return -1;
  }
}

template <class T>
T& given(T* pointer) {
  if (!pointer) throw srdeploy::Error("An argument is null. Check what srdeploy_open returned.");
  return *pointer;
}

template <class Frame>
Frame view(const srdeploy_frame* frame) {
  const srdeploy_frame& f = given(frame);
  return {f.data, f.width, f.height, f.pitch, f.chroma, f.chroma_pitch};
}

}  // namespace

srdeploy_upscaler* srdeploy_open(const char* bundle, srdeploy_format format, const char* backend) {
  srdeploy_upscaler* result = nullptr;
  guarded([&] {
    srdeploy::Options options;
    options.format = static_cast<srdeploy::Format>(format);
    if (backend) options.backend = backend;
    result = new srdeploy_upscaler{srdeploy::Upscaler(&given(bundle), options)};
    return 0;
  });
  return result;
}

void srdeploy_close(srdeploy_upscaler* upscaler) { delete upscaler; }

int srdeploy_scale(const srdeploy_upscaler* upscaler) {
  return guarded([&] { return given(upscaler).upscaler.scale(); });
}

int srdeploy_upscale(srdeploy_upscaler* upscaler, const srdeploy_frame* input,
                     const srdeploy_frame* output) {
  return guarded([&] {
    given(upscaler).upscaler.upscale(view<srdeploy::Input>(input), view<srdeploy::Output>(output));
    return 0;
  });
}

int srdeploy_upscale_on_device(srdeploy_upscaler* upscaler, const srdeploy_frame* input,
                               const srdeploy_frame* output, void* cuda_stream) {
  return guarded([&] {
    given(upscaler).upscaler.upscale_on_device(view<srdeploy::Input>(input),
                                               view<srdeploy::Output>(output), cuda_stream);
    return 0;
  });
}

int srdeploy_verify(srdeploy_upscaler* upscaler, double* drop_db) {
  return guarded([&] {
    const srdeploy::Verification result = given(upscaler).upscaler.verify();
    if (drop_db) *drop_db = result.reference_psnr_db - result.psnr_db;
    return result.passed ? 0 : 1;
  });
}

const char* srdeploy_error(void) { return last_error.c_str(); }
