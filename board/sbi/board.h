/* Under SBI, board.toml says all that there is to say of a board. */
