/* The C interface. srdeploy.hpp explains each call. */
#ifndef SRDEPLOY_H
#define SRDEPLOY_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

typedef struct srdeploy_upscaler srdeploy_upscaler;
typedef enum { SRDEPLOY_RGB8, SRDEPLOY_BGR8, SRDEPLOY_NV12 } srdeploy_format;

typedef struct {
  uint8_t* data;
  int width;
  int height;
  size_t pitch;
  uint8_t* chroma;
  size_t chroma_pitch;
} srdeploy_frame;

/* Null on failure. A null `backend` means "auto". */
srdeploy_upscaler* srdeploy_open(const char* bundle, srdeploy_format format, const char* backend);
void srdeploy_close(srdeploy_upscaler* upscaler);

/* These return -1 on failure. */
int srdeploy_scale(const srdeploy_upscaler* upscaler);
int srdeploy_upscale(srdeploy_upscaler* upscaler, const srdeploy_frame* input,
                     const srdeploy_frame* output);
int srdeploy_upscale_on_device(srdeploy_upscaler* upscaler, const srdeploy_frame* input,
                               const srdeploy_frame* output, void* cuda_stream);
/* 0 if the engine is within its budget, and 1 if not. `drop_db` may be null. */
int srdeploy_verify(srdeploy_upscaler* upscaler, double* drop_db);

/* Why this thread's last call failed. */
const char* srdeploy_error(void);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
