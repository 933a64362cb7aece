/* The guest's end of a session. runner/session.py is the other.
 *
 * The host numbers its requests, and repeats each until it has the answer. The guest runs only the
 * next number, and keeps its last answer for a repeat. So it needs no clock. */
#include <stddef.h>

#include "tq_board.h"
#include "tq_protocol.h"
#include "tq_runtime.h"

static enum { NO_HOST, ARRIVED, TAKEN, ANSWERED } stage; /* of `request` */
static struct tq_frame heard, request, answer;
static struct tq_parser parser;

static void notify(uint8_t kind) { tq_write_frame(kind, 0, NULL, 0); }

static void copy_frame(struct tq_frame *to, const struct tq_frame *from) {
  __builtin_memcpy(to, from, offsetof(struct tq_frame, payload) + from->length);
}

static void write_answer(void) {
  tq_write_frame(answer.kind, request.number, answer.payload, answer.length);
}

/* Returns whether the byte ended a damaged frame. */
static bool hear_byte(void) {
  enum tq_parsed parsed = tq_parse(&parser, tq_board_read_byte(), &heard);
  if (parsed != TQ_PARSED_FRAME) return parsed == TQ_PARSED_DAMAGE;
  if (heard.kind & TQ_FROM_GUEST) return false; /* the line echoes */

  bool is_next = stage == ANSWERED && heard.number == request.number + 1;
  if (stage != NO_HOST && heard.number == request.number) {
    if (stage == ANSWERED) write_answer();
  } else if (is_next || heard.kind == TQ_FRAME_HELLO) {
    copy_frame(&request, &heard);
    stage = ARRIVED;
  } else if (stage == NO_HOST) {
    notify(TQ_FRAME_READY); /* the host has missed a reset */
  }
  return false;
}

static void hear_what_waits(void) {
  while (tq_board_byte_waiting()) hear_byte();
}

static void await_request(void) {
  while (stage != ARRIVED) {
    if (hear_byte() && stage != NO_HOST) notify(TQ_FRAME_AGAIN);
  }
}

static void give_answer(uint8_t kind, const void *payload, uint16_t length) {
  answer.kind = kind;
  answer.length = length;
  if (length) __builtin_memcpy(answer.payload, payload, length);
  stage = ANSWERED;
  write_answer();
}

void tq_receive(struct tq_frame *frame) {
  await_request();
  copy_frame(frame, &request);
  stage = TAKEN;
}

bool tq_host_has_changed(void) {
  await_request();
  return request.kind == TQ_FRAME_HELLO;
}

void tq_send(uint8_t kind, const void *payload, uint16_t length) {
  if (stage == ANSWERED) {
    hear_what_waits();
    /* Part of a frame: the rest may have overflowed the UART while the guest was at work. */
    if (stage == ANSWERED && parser.count) notify(TQ_FRAME_AGAIN);
  }
  while (stage != TAKEN) {
    if (tq_host_has_changed()) return;
    if (request.kind == TQ_FRAME_RESUME || request.kind == TQ_FRAME_CANCEL) break;
    give_answer(TQ_FRAME_REFUSED, &(uint32_t){TQ_REFUSED_KIND}, sizeof(uint32_t));
  }
  give_answer(kind, payload, length);
}

void tq_refuse(enum tq_refusal reason) {
  tq_send(TQ_FRAME_REFUSED, &(uint32_t){reason}, sizeof(uint32_t));
}

bool tq_unpack(const struct tq_frame *frame, void *payload, uint16_t size) {
  if (frame->length != size) {
    tq_refuse(TQ_REFUSED_ARGUMENTS);
    return false;
  }
  __builtin_memcpy(payload, frame->payload, size);
  return true;
}

bool tq_cancel_requested(void) {
  hear_what_waits();
  return request.kind == TQ_FRAME_CANCEL || request.kind == TQ_FRAME_HELLO;
}

/* Any byte asks for it, since a UART that nobody reads keeps only the first few. */
void tq_report_progress(void) {
  if (!tq_board_byte_waiting()) return;
  hear_what_waits();
  uint32_t position[] = {tq_monitor()->entry, tq_monitor()->call};
  tq_write_frame(TQ_FRAME_PROGRESS, 0, position, sizeof position);
}

static void spin_until_request(void) {
  for (;;) {
    if (!tq_board_byte_waiting()) continue; /* the UART wakes only the lead */
    enum tq_parsed parsed = tq_parse(&parser, tq_board_read_byte(), &heard);
    if (parsed == TQ_PARSED_FRAME && !(heard.kind & TQ_FROM_GUEST)) return;
  }
}

_Noreturn void tq_repeat_fault(const void *payload, uint16_t length) {
  for (;;) {
    tq_write_frame(TQ_FRAME_FAULT, 0, payload, length);
    spin_until_request();
  }
}
