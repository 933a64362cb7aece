/* The requests of a host that cannot reach RAM itself: READ, WRITE, CHECK and CLEAR. */
#include <stddef.h>

#include "tq_board.h"
#include "tq_protocol.h"
#include "tq_ram.h"

static bool holds(struct tq_region region, struct tq_region part) {
  uint64_t start = part.offset - region.offset;
  return part.offset >= region.offset && start <= region.size && part.size <= region.size - start;
}

/* Never the image, the stacks, or a hole of the board's between two weights. */
static bool is_open_to_host(struct tq_region part, bool to_write) {
  const struct tq_config *c = &tq_config;
  bool is_in_weights = holds(c->chunks.hashes, part);
  for (uint64_t i = 0; i < c->chunks.span_count; i++) {
    is_in_weights |= holds(c->chunks.spans[i], part);
  }
  if (is_in_weights) return !(to_write && c->weights_are_read_only);
  return holds(c->monitor, part) || holds(c->io, part) || holds(c->state, part) ||
         holds(c->workspace, part);
}

void tq_serve_read(const struct tq_frame *frame) {
  struct tq_region part;
  if (!tq_unpack(frame, &part, sizeof part)) return;
  if (part.size > TQ_MAX_PAYLOAD) {
    tq_refuse(TQ_REFUSED_ARGUMENTS);
  } else if (!is_open_to_host(part, false)) {
    tq_refuse(TQ_REFUSED_ADDRESS);
  } else {
    tq_send(TQ_FRAME_DONE, tq_board_ram() + part.offset, (uint16_t)part.size);
  }
}

void tq_serve_write(const struct tq_frame *frame) {
  struct tq_region part;
  if (frame->length < sizeof part.offset) {
    tq_refuse(TQ_REFUSED_ARGUMENTS);
    return;
  }
  __builtin_memcpy(&part.offset, frame->payload, sizeof part.offset);
  part.size = frame->length - sizeof part.offset;
  if (!is_open_to_host(part, true)) {
    tq_refuse(TQ_REFUSED_ADDRESS);
    return;
  }
  __builtin_memcpy(tq_board_ram() + part.offset, frame->payload + sizeof part.offset, part.size);
  tq_send(TQ_FRAME_DONE, NULL, 0);
}

void tq_serve_check(const struct tq_frame *frame) {
  static uint8_t is_sound[TQ_MAX_PAYLOAD];
  struct {
    uint32_t first, count;
  } chunks;
  if (!tq_unpack(frame, &chunks, sizeof chunks)) return;
  if (chunks.count > sizeof is_sound ||
      (uint64_t)chunks.first + chunks.count > tq_chunk_count(&tq_config.chunks)) {
    tq_refuse(TQ_REFUSED_ARGUMENTS);
    return;
  }
  for (uint32_t i = 0; i < chunks.count; i++) {
    is_sound[i] = tq_ram_chunk_is_sound(chunks.first + i);
    tq_report_progress();
  }
  tq_send(TQ_FRAME_DONE, is_sound, (uint16_t)chunks.count);
}

void tq_serve_clear(const struct tq_frame *frame) {
  if (frame->length) {
    tq_refuse(TQ_REFUSED_ARGUMENTS);
    return;
  }
  tq_clear_arenas(tq_report_progress);
  tq_send(TQ_FRAME_DONE, NULL, 0);
}

void tq_serve_pause(void) {
  static struct tq_frame frame;
  while (!tq_host_has_changed()) {
    tq_receive(&frame);
    if (frame.kind == TQ_FRAME_RESUME) return;
    if (frame.kind == TQ_FRAME_READ) {
      tq_serve_read(&frame);
    } else if (frame.kind == TQ_FRAME_WRITE) {
      tq_serve_write(&frame);
    } else {
      tq_refuse(TQ_REFUSED_KIND);
    }
  }
}
