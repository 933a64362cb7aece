/* A terminal, on the UART or on the standard streams. */
#ifndef TQ_CONSOLE_H
#define TQ_CONSOLE_H

#include "tq_text.h"

void tq_print(const char *text);
void tq_print_number(int64_t number);

/* Spells out a character that would command the terminal, as in \x1b. */
void tq_show(uint32_t character);

enum tq_line_status { TQ_LINE_READ, TQ_LINE_TOO_LONG, TQ_LINE_END_OF_INPUT };

/* Reads a line as valid UTF-8, with echo and backspace. LF, CR or CRLF ends it. */
enum tq_line_status tq_read_line(uint8_t *line, size_t capacity, size_t *size);

/* The line beneath those, which is uart.c or streams.c. */

enum { TQ_NO_MORE_BYTES = -1, TQ_CTRL_C = 3 };
int tq_read_byte(void);
void tq_write_byte(uint8_t byte);

/* Whether what is typed is shown without our help. */
bool tq_line_echoes(void);

/* Moves what has come on the UART to a queue, so that the UART's own does not overflow. */
void tq_poll_input(void);

/* Whether a Ctrl-C has come since the last byte was read. */
bool tq_interrupted(void);

#endif
