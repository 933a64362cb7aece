/* What differs in name alone between machine mode and a supervisor-mode payload under SBI. */
#ifndef TQ_PRIVILEGE_H
#define TQ_PRIVILEGE_H

#ifdef BOARD_SBI
#define IN_MODE(name) s##name
#define INTERRUPTS_ON (1 << 1)
#define DOORBELL_INTERRUPT (1 << 1)
#define DEVICE_INTERRUPT (1 << 9)
#else
#define IN_MODE(name) m##name
#define INTERRUPTS_ON (1 << 3)
#define DOORBELL_INTERRUPT (1 << 3)
#define DEVICE_INTERRUPT (1 << 11)
#endif

#ifndef BOARD_FIRMWARE_BYTES
#define BOARD_FIRMWARE_BYTES 0
#endif

#define QUOTED(text) #text
#define EXPANDED_AND_QUOTED(text) QUOTED(text)
#define MODE_CSR(name) EXPANDED_AND_QUOTED(IN_MODE(name))
#define MODE_WRITE(name, value) __asm__ volatile("csrw " MODE_CSR(name) ", %0" ::"r"(value) : "memory")
#define MODE_READ(name)                                          \
  __extension__({                                                \
    uint64_t value_;                                             \
    __asm__ volatile("csrr %0, " MODE_CSR(name) : "=r"(value_)); \
    value_;                                                      \
  })

#endif
