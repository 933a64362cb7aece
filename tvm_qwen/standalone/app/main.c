/* A chat on the UART. app/settings.h has what `tvm-qwen export` fixed. */
#include "app/tq_console.h"
#include "app/tq_dialogue.h"
#include "tq_board.h"
#include "tq_runtime.h"

int tq_main(void) {
  tq_converse();
  return 0;
}

/* tq_model.h and tq_runtime.h list the faults, and metadata.json the calls. */
_Noreturn void tq_on_fault(const struct tq_fault_report *report) {
  tq_print("\n");
  tq_print(tq_explanation);
  tq_print(tq_explanation[0] ? ": fault " : "fault ");
  tq_print_number(report->fault);
  tq_print(" in call ");
  tq_print_number((int32_t)report->call);
  tq_print(", detail ");
  tq_print_number(report->detail);
  tq_print("\n");
  tq_board_power_off(1);
}
