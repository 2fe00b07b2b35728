#include "hash.h"

#include <string.h>

/* Sixteen bytes a step: table[k][b] is the remainder of b followed by k zero bytes. */
static uint32_t table[16][256];

static void fill_table(void) {
    static clm_mutex lock = CLM_MUTEX_INITIALIZER;
    static bool is_filled;
    clm_lock(&lock);
    for (uint32_t byte = 0; !is_filled && byte < 256; byte++) {
        uint32_t remainder = byte;
        for (int bit = 0; bit < 128; bit++) {
            remainder = (remainder >> 1) ^ (remainder & 1 ? 0xEDB88320u : 0);
            table[bit / 8][byte] = remainder;
        }
    }
    is_filled = true;
    clm_unlock(&lock);
}

/* Of four bytes that `zeros` zero bytes follow. */
static inline uint32_t remainder_of(const unsigned char *at, uint32_t crc, int zeros) {
    uint32_t word = crc ^ (at[0] | (uint32_t)at[1] << 8 | (uint32_t)at[2] << 16 |
                           (uint32_t)at[3] << 24);
    return (table[zeros + 3][word & 255] ^ table[zeros + 2][word >> 8 & 255]) ^
           (table[zeros + 1][word >> 16 & 255] ^ table[zeros][word >> 24]);
}

uint32_t clm_extend_crc32(uint32_t crc, clm_bytes bytes) {
    fill_table();
    crc = ~crc;
    const unsigned char *at = bytes.data;
    size_t left = bytes.size;
    for (; left >= 16; at += 16, left -= 16)
        crc = remainder_of(at + 12, 0, 0) ^ remainder_of(at + 8, 0, 4) ^
              remainder_of(at + 4, 0, 8) ^ remainder_of(at, crc, 12);
    for (; left; at++, left--) crc = table[0][(crc ^ *at) & 255] ^ crc >> 8;
    return ~crc;
}

/* FIPS 180-4: the fractions of the square roots, and of the cube roots, of the first primes. */
static const uint32_t initial_state[8] = {
    0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a, 0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19,
};
static const uint32_t round_constants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

typedef struct sha256 {
    uint32_t state[8];
    unsigned char block[64];
    uint64_t bytes;
} sha256;

static uint32_t rotate(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

static void compress(sha256 *hash) {
    uint32_t w[64], v[8];
    for (int t = 0; t < 16; t++) {
        const unsigned char *at = hash->block + 4 * t;
        w[t] = (uint32_t)at[0] << 24 | (uint32_t)at[1] << 16 | (uint32_t)at[2] << 8 | at[3];
    }
    for (int t = 16; t < 64; t++)
        w[t] = w[t - 16] + (rotate(w[t - 15], 7) ^ rotate(w[t - 15], 18) ^ w[t - 15] >> 3) +
               w[t - 7] + (rotate(w[t - 2], 17) ^ rotate(w[t - 2], 19) ^ w[t - 2] >> 10);
    memcpy(v, hash->state, sizeof v);
    for (int t = 0; t < 64; t++) {
        uint32_t first = v[7] + (rotate(v[4], 6) ^ rotate(v[4], 11) ^ rotate(v[4], 25)) +
                         ((v[4] & v[5]) ^ (~v[4] & v[6])) + round_constants[t] + w[t];
        uint32_t second = (rotate(v[0], 2) ^ rotate(v[0], 13) ^ rotate(v[0], 22)) +
                          ((v[0] & v[1]) ^ (v[0] & v[2]) ^ (v[1] & v[2]));
        v[7] = v[6], v[6] = v[5], v[5] = v[4], v[4] = v[3] + first;
        v[3] = v[2], v[2] = v[1], v[1] = v[0], v[0] = first + second;
    }
    for (int i = 0; i < 8; i++) hash->state[i] += v[i];
}

static void absorb(sha256 *hash, unsigned char byte) {
    hash->block[hash->bytes++ % 64] = byte;
    if (hash->bytes % 64 == 0) compress(hash);
}

void clm_sha256(const clm_bytes *pieces, size_t count, unsigned char digest[CLM_DIGEST_BYTES]) {
    sha256 hash = {0};
    memcpy(hash.state, initial_state, sizeof hash.state);
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < pieces[i].size; j++) absorb(&hash, pieces[i].data[j]);
    uint64_t bits = hash.bytes * 8;
    absorb(&hash, 0x80);
    while (hash.bytes % 64 != 56) absorb(&hash, 0);
    for (int shift = 56; shift >= 0; shift -= 8) absorb(&hash, (unsigned char)(bits >> shift));
    for (int i = 0; i < CLM_DIGEST_BYTES; i++)
        digest[i] = (unsigned char)(hash.state[i / 4] >> (24 - i % 4 * 8));
}

void clm_hex(const unsigned char digest[CLM_DIGEST_BYTES], char text[CLM_HEX_BYTES]) {
    for (int i = 0; i < CLM_HEX_BYTES - 1; i++)
        text[i] = "0123456789abcdef"[digest[i / 2] >> (i % 2 ? 0 : 4) & 15];
    text[CLM_HEX_BYTES - 1] = '\0';
}
