/* The application in a package's image: it answers the host's requests until it is turned off. */
#include "tq_board.h"
#include "tq_protocol.h"
#include "tq_runtime.h"

/* For a board whose line needs no readying. */
__attribute__((weak)) void tq_board_buffer_input(void) {}

int tq_main(void) {
  static struct tq_frame frame;
  tq_board_buffer_input();
  tq_send(TQ_FRAME_READY, tq_config.bundle_id, sizeof tq_config.bundle_id);
  for (;;) {
    tq_receive(&frame);
    switch (frame.kind) {
      case TQ_FRAME_CALL:
        tq_serve_call(&frame);
        break;
      case TQ_FRAME_GENERATE:
        tq_serve_generate(&frame);
        break;
      case TQ_FRAME_PROFILE_STEP:
        tq_serve_profile_step(&frame);
        break;
      case TQ_FRAME_CANCEL: /* it crossed the end of its request on the line */
        break;
      default:
        tq_refuse(TQ_REFUSED_KIND);
    }
  }
}

_Noreturn void tq_on_fault(const struct tq_fault_report *report) {
  static uint8_t payload[sizeof *report + TQ_EXPLANATION_BYTES];
  __builtin_memcpy(payload, report, sizeof *report);
  uint16_t length = sizeof *report;
  for (const char *at = tq_explanation; *at; at++) payload[length++] = (uint8_t)*at;
  tq_send(TQ_FRAME_FAULT, payload, length);
  tq_board_park();
}
