/* Frames on the serial line. docs/package.md describes them; runner/protocol.py is the other end. */
#ifndef TQ_PROTOCOL_H
#define TQ_PROTOCOL_H

#include <stdbool.h>
#include <stdint.h>

#define TQ_MAX_PAYLOAD 4096

enum tq_frame_kind {
  /* From the host. */
  TQ_FRAME_CALL = 0x01,
  TQ_FRAME_RESUME = 0x02,
  TQ_FRAME_CANCEL = 0x03,
  TQ_FRAME_GENERATE = 0x04,
  TQ_FRAME_PROFILE_STEP = 0x05,
  /* From the guest. */
  TQ_FRAME_READY = 0x81,
  TQ_FRAME_DONE = 0x82,
  TQ_FRAME_PAUSED = 0x83,
  TQ_FRAME_REFUSED = 0x84,
  TQ_FRAME_FAULT = 0x85,
  TQ_FRAME_TOKENS = 0x86,
};

enum tq_refusal {
  TQ_REFUSED_CORRUPT = 1,
  TQ_REFUSED_KIND = 2,
  TQ_REFUSED_ARGUMENTS = 3,
};

struct tq_frame {
  uint8_t kind;
  uint16_t length;
  uint8_t payload[TQ_MAX_PAYLOAD];
};

void tq_send(uint8_t kind, const void *payload, uint16_t length);
void tq_refuse(enum tq_refusal reason);

/* Sleeps until a sound frame has come. Damaged ones are refused on the way. */
void tq_receive(struct tq_frame *frame);

/* Copies out a payload of exactly `size` bytes, or refuses the frame and returns false. */
bool tq_unpack(const struct tq_frame *frame, void *payload, uint16_t size);

/* For a long request to poll. It does not sleep unless the host has begun a frame. */
bool tq_cancel_requested(void);

/* The requests. Each ends its answer with DONE or REFUSED. */
void tq_serve_call(const struct tq_frame *frame);
void tq_serve_generate(const struct tq_frame *frame);
void tq_serve_profile_step(const struct tq_frame *frame);

#endif
