#include "engine/nodes/cipher.h"

#include <sodium.h>

enum { TAG_BYTES = crypto_aead_chacha20poly1305_ietf_ABYTES };
_Static_assert(CIPHER_KEY_BYTES == crypto_aead_chacha20poly1305_ietf_KEYBYTES, "libsodium's size");

typedef struct {
    unsigned char bytes[crypto_aead_chacha20poly1305_ietf_NPUBBYTES];
} Nonce;

static Nonce next_nonce(Cipher *cipher) {
    Nonce nonce = {0};
    memcpy(nonce.bytes, &cipher->message_count, sizeof cipher->message_count);
    cipher->message_count++;
    return nonce;
}

void cipher_encrypt(Cipher *cipher, Buffer *message) {
    size_t size = message->size;
    Nonce nonce = next_nonce(cipher);
    buffer_extend(message, TAG_BYTES);
    unsigned char *bytes = (unsigned char *)message->data;
    crypto_aead_chacha20poly1305_ietf_encrypt(bytes, NULL, bytes, size, NULL, 0, NULL, nonce.bytes,
                                              cipher->key);
}

bool cipher_decrypt(Cipher *cipher, Str encrypted, Buffer *message) {
    if (encrypted.size < TAG_BYTES) return false;
    Nonce nonce = next_nonce(cipher);
    buffer_truncate(message, 0);
    unsigned char *bytes = (unsigned char *)buffer_extend(message, encrypted.size - TAG_BYTES);
    return crypto_aead_chacha20poly1305_ietf_decrypt(bytes, NULL, NULL, (const unsigned char *)encrypted.data,
                                                     encrypted.size, NULL, 0, nonce.bytes, cipher->key) == 0;
}
