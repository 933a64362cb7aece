/* A QEMU plugin that tells model.py which instructions ran between two marks of tq_cycles.h.
 *
 * It counts each edge, which is a translation block together with the block before it. A whole
 * trace would be too long to model, so it writes only the stretch around an edge whenever that
 * edge's count first passes a power of 3. The output has a line for each of:
 *
 *   block ID WORD...            a block's instructions
 *   edge ID BLOCK
 *   stretch WARM VSET EDGE...   the first WARM edges only fill the pipeline; VSET is in force
 *   span EDGE COUNT...          all that ran between two marks
 */
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Distributions install no header for these. */
typedef void callback(unsigned cpu, void *data);
void qemu_plugin_register_vcpu_tb_trans_cb(uint64_t id, void (*)(uint64_t id, void *tb));
void qemu_plugin_register_vcpu_tb_exec_cb(void *tb, callback *, int flags, void *data);
void qemu_plugin_register_vcpu_insn_exec_cb(void *insn, callback *, int flags, void *data);
size_t qemu_plugin_tb_n_insns(const void *tb);
void *qemu_plugin_tb_get_insn(const void *tb, size_t index);
size_t qemu_plugin_insn_size(const void *insn);
void *qemu_plugin_insn_haddr(const void *insn);

int qemu_plugin_version = API_VERSION;

enum { MARK_START = 0x00102013, MARK_STOP = 0x00202013, MARK_TRAP = 0x00302013 };
/* The last is the `li a7, 139` with which a signal's handler returns. */
enum { MRET = 0x30200073, SRET = 0x10200073, SIGRETURN = 0x08b00893 };
/* In instructions: enough to fill a large reorder buffer, and to follow a loop's steady state. */
enum { WARM = 300, AFTER = 300, HISTORY = 512, NOBODY = -1 };

struct edge {
  struct edge *sibling, *next_in_span;
  struct block *from, *to;
  uint64_t count, next_sample;
  unsigned id;
};

struct block {
  struct edge *edges;
  unsigned id, length;
  uint32_t last_vset;
  bool enters_trap, leaves_trap;
  uint32_t words[];
};

static FILE *output;
static _Atomic int watched_cpu = NOBODY;
static bool in_trap;
static struct block *previous;
static struct edge *span;
static uint32_t vset;

static struct step {
  struct edge *edge;
  uint32_t vset;
} history[HISTORY];
static uint64_t steps;

/* The stretch that is being taken, and how many more instructions it wants. */
static struct step *stretch;
static size_t stretch_length, stretch_room, stretch_warm;
static int wanted;

static void *allocate(void *old, size_t size) {
  void *memory = old ? realloc(old, size) : calloc(1, size);
  if (!memory) abort();
  return memory;
}

static struct edge *edge_to(struct block *block) {
  static unsigned block_count, edge_count;
  for (struct edge *edge = block->edges; edge; edge = edge->sibling) {
    if (edge->from == previous) return edge;
  }
  if (!block->edges) {
    fprintf(output, "block %x", block->id = block_count++);
    for (unsigned n = 0; n < block->length; n++) fprintf(output, " %x", block->words[n]);
    fputc('\n', output);
  }
  fprintf(output, "edge %x %x\n", edge_count, block->id);
  struct edge *edge = allocate(NULL, sizeof *edge);
  *edge = (struct edge){block->edges, NULL, previous, block, 0, 1, edge_count++};
  return block->edges = edge;
}

static void extend_stretch(struct step step) {
  if (stretch_length == stretch_room) {
    stretch = allocate(stretch, (stretch_room = 2 * stretch_room + HISTORY) * sizeof *stretch);
  }
  stretch[stretch_length++] = step;
}

static void begin_stretch(void) {
  uint64_t first = steps;
  for (unsigned length = 0; first && length < WARM;) {
    length += history[--first % HISTORY].edge->to->length;
  }
  stretch_warm = steps - first;
  while (first < steps) extend_stretch(history[first++ % HISTORY]);
}

static void end_stretch(void) {
  if (!stretch_length) return;
  fprintf(output, "stretch %zx %x", stretch_warm, stretch[0].vset);
  for (size_t n = 0; n < stretch_length; n++) fprintf(output, " %x", stretch[n].edge->id);
  fputc('\n', output);
  stretch_length = 0;
}

static void on_block(unsigned cpu, void *data) {
  struct block *block = data;
  if ((int)cpu != watched_cpu) return;
  /* A trap stands in for an instruction that the real core has, and which has its own cost. */
  if (in_trap || block->enters_trap) {
    in_trap = !block->leaves_trap;
    return;
  }
  struct step step = {edge_to(block), vset};
  struct edge *edge = step.edge;
  if (!edge->count++) edge->next_in_span = span, span = edge;
  if (edge->count == edge->next_sample) {
    edge->next_sample *= 3;
    if (!stretch_length) begin_stretch();
    wanted = AFTER;
  }
  if (wanted > 0) {
    extend_stretch(step);
    if ((wanted -= block->length) <= 0) end_stretch();
  }
  history[steps++ % HISTORY] = step;
  previous = block;
  if (block->last_vset) vset = block->last_vset;
}

static void on_start(unsigned cpu, void *data) {
  watched_cpu = cpu;
  previous = NULL;
  steps = 0;
}

static void on_stop(unsigned cpu, void *data) {
  watched_cpu = NOBODY;
  wanted = 0;
  end_stretch();
  fputs("span", output);
  for (; span; span->count = 0, span = span->next_in_span) {
    fprintf(output, " %x %llx", span->id, (unsigned long long)span->count);
  }
  fputc('\n', output);
  fflush(output);
}

static bool is_vset(uint32_t word) { return (word & 0x707f) == 0x7057; }
/* A csrrw of mscratch or sscratch, with which a trap's handler gets its first free register. */
static bool swaps_scratch(uint32_t word) { return (word & 0xdff0707f) == 0x14001073; }

static void on_translation(uint64_t id, void *tb) {
  size_t length = qemu_plugin_tb_n_insns(tb);
  struct block *block = allocate(NULL, sizeof *block + length * sizeof *block->words);
  for (uint32_t *word = block->words; block->length < length; word++) {
    void *insn = qemu_plugin_tb_get_insn(tb, block->length++);
    const void *bytes = qemu_plugin_insn_haddr(insn);
    if (bytes) memcpy(word, bytes, qemu_plugin_insn_size(insn) == 2 ? 2 : 4);
    if (*word == MARK_START) qemu_plugin_register_vcpu_insn_exec_cb(insn, on_start, 0, NULL);
    if (*word == MARK_STOP) qemu_plugin_register_vcpu_insn_exec_cb(insn, on_stop, 0, NULL);
    if (is_vset(*word)) block->last_vset = *word;
    block->enters_trap |= swaps_scratch(block->words[0]) || *word == MARK_TRAP;
    block->leaves_trap |= *word == MRET || *word == SRET || *word == SIGRETURN;
  }
  qemu_plugin_register_vcpu_tb_exec_cb(tb, on_block, 0, block);
}

/* The one argument is output=PATH. */
int qemu_plugin_install(uint64_t id, const void *info, int argc, char **argv) {
  if (argc != 1 || !(output = fopen(argv[0] + strlen("output="), "a"))) return 1;
  qemu_plugin_register_vcpu_tb_trans_cb(id, on_translation);
  return 0;
}
