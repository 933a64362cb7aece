/* The application in a package's image: it answers the host's requests until it is turned off. */
#include <stddef.h>

#include "tq_board.h"
#include "tq_protocol.h"
#include "tq_runtime.h"

enum { HELLO_WANTS_PROGRESS = 1 };

/* The host has the arenas cleared and the weights checked, and can send those that are wrong. */
void tq_prepare_ram(void) {}

/* For a board whose line needs no readying. */
__attribute__((weak)) void tq_board_buffer_input(void) {}

static void serve_hello(const struct tq_frame *frame) {
  uint32_t flags;
  if (!tq_unpack(frame, &flags, sizeof flags)) return;
  tq_before_call = flags & HELLO_WANTS_PROGRESS ? tq_report_progress : NULL;
  tq_send(TQ_FRAME_DONE, tq_config.image_id, sizeof tq_config.image_id);
}

int tq_main(void) {
  static void (*const services[])(const struct tq_frame *) = {
      [TQ_FRAME_CALL] = tq_serve_call,
      [TQ_FRAME_GENERATE] = tq_serve_generate,
      [TQ_FRAME_PROFILE_STEP] = tq_serve_profile_step,
      [TQ_FRAME_HELLO] = serve_hello,
      [TQ_FRAME_READ] = tq_serve_read,
      [TQ_FRAME_WRITE] = tq_serve_write,
      [TQ_FRAME_CHECK] = tq_serve_check,
      [TQ_FRAME_CLEAR] = tq_serve_clear,
  };
  static struct tq_frame frame;
  tq_board_buffer_input();
  tq_write_frame(TQ_FRAME_READY, 0, NULL, 0);
  for (;;) {
    tq_receive(&frame);
    if (frame.kind < sizeof services / sizeof *services && services[frame.kind]) {
      services[frame.kind](&frame);
    } else {
      tq_refuse(TQ_REFUSED_KIND);
    }
  }
}

_Noreturn void tq_on_fault(const struct tq_fault_report *report) {
  static uint8_t payload[sizeof *report + TQ_EXPLANATION_BYTES];
  __builtin_memcpy(payload, report, sizeof *report);
  uint16_t length = sizeof *report;
  for (const char *at = tq_explanation; *at; at++) payload[length++] = (uint8_t)*at;
  tq_repeat_fault(payload, length);
}
