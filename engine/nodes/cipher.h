// Encrypts and authenticates the messages of one connection, with ChaCha20-Poly1305. Each direction has a key
// of its own, and a message's nonce is its number. So one that is changed, dropped, repeated or sent back
// does not decrypt.
#pragma once

#include <stdint.h>

#include "base/str.h"

enum { CIPHER_KEY_BYTES = 32 };

// One direction. Set the key; zero the rest.
typedef struct {
    unsigned char key[CIPHER_KEY_BYTES];
    uint64_t message_count;
} Cipher;

typedef struct {
    Cipher sending, receiving;
} Session;

// In place. The message grows by its tag.
void cipher_encrypt(Cipher *cipher, Buffer *message);
// Overwrites `message`. False if this is not the next one that the other end encrypted.
bool cipher_decrypt(Cipher *cipher, Str encrypted, Buffer *message);
