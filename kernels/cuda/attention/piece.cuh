// How prefill attention is cut up. A span's rows for one KV head are its tokens times that head's queries, so
// that they share each read of the cache. A piece is a run of those rows.
#pragma once

#include "kernels/cuda/attention/attention.cuh"
#include "kernels/cuda/attention/staging.cuh"

// How many positions of a block the tensor copy engine takes at once.
inline __host__ __device__ int box_rows(const Batch &batch) {
    return MIN(batch.block_size, STAGED_BOX);
}

// [tokens, heads, some size], which may be part of a wider array.
struct HeadArray {
    Bf16 *first;
    size_t token_stride;
    int head_stride;

    __device__ Bf16 *at(int token, int head) const {
        return first + token * token_stride + head * head_stride;
    }
};

struct Piece {
    int rows; // 0 past the last piece
    int kv_head;
    int first_block;              // or, if the span is staged, its first row there
    int first_token, first_row;   // the span's first token in the batch, and our first among its rows
    int span_position;            // of the span's first token
    int begin, end;               // the positions that some row sees,
    int common_begin, common_end; // and those that all see

    __device__ bool needs_mask(int key, int count) const {
        return key < common_begin || key + count > common_end;
    }
};

// What the host can tell of their number without the spans.
inline int most_pieces(const Attention &attention, const Batch &batch, int size) {
    const int rows = (batch.token_count - batch.decode_count) * (attention.heads / attention.kv_heads);
    return (rows / size + batch.span_count - batch.decode_count) * attention.kv_heads;
}

// Those of either the staged spans or the others. Within a span the latest rows come first, since they see
// the most keys.
struct Pieces {
    const Attention &attention;
    const Batch &batch;
    const int size; // in rows
    const StagedSpans staged;
    const bool are_staged;
    const int group = attention.heads / attention.kv_heads;

    // The whole warp calls these two.
    __device__ int count() const {
        int total;
        find_span(batch.spans, batch.decode_count, batch.span_count, INT_MAX, total,
                  [&](const Span &span) { return per_head(span); });
        return total * attention.kv_heads;
    }

    __device__ Piece find(int number) const {
        const int wanted = number / attention.kv_heads;
        int before, found = find_span(batch.spans, batch.decode_count, batch.span_count, wanted, before,
                                      [&](const Span &span) { return per_head(span); });
        if (found == batch.span_count) return {};
        const Span span = batch.spans[found];
        const int first_row = (before + per_head(span) - 1 - wanted) * size;
        Piece piece = {min(span.token_count * group - first_row, size),
                       number % attention.kv_heads,
                       are_staged ? staged.first_row(batch, found) : span.first_block,
                       span.first_token,
                       first_row,
                       span.length - span.token_count};
        const int first = position_of(piece, 0), last = position_of(piece, size);
        piece.begin = window_start(attention, first);
        piece.end = last + 1;
        piece.common_begin = window_start(attention, last);
        piece.common_end = first + 1;
        return piece;
    }

    __device__ int position_of(const Piece &piece, int row) const {
        return piece.span_position + (piece.first_row + min(row, piece.rows - 1)) / group;
    }

    // The first and last position that a row sees, counted from `origin`.
    __device__ int2 keys_seen(const Piece &piece, int row, int origin) const {
        int position = position_of(piece, row);
        return {window_start(attention, position) - origin, position - origin};
    }

    // Or null, past the piece's rows.
    __device__ Bf16 *head_of(const Piece &piece, int row, const HeadArray &array) const {
        const int own = piece.first_row + row;
        return row < piece.rows
                   ? array.at(piece.first_token + own / group, piece.kv_head * group + own % group)
                   : nullptr;
    }

  private:
    __device__ int per_head(const Span &span) const {
        return staged.has(span) == are_staged ? CEIL_DIV(span.token_count * group, size) : 0;
    }
};

// What latent attention adds to staged keys, whose other part and values are then of EXPANDED_SIZE.
constexpr int SHARED_SIZE = 64;

// Attention of queries that have been turned, to keys and values that have been stored.
struct Prefill {
    Attention attention; // head_size is that of the values
    Batch batch;
    HeadArray queries, out;
    Staging staging;

    __host__ __device__ int shared_column() const {
        return 2 * attention.kv_heads * attention.head_size;
    }
    bool has_shared_keys() const {
        return staging.width > shared_column();
    }

    // One warp's rows, from `first_row` of the piece on.
    template <typename Softmax>
    __device__ void write(Softmax &softmax, const Pieces &pieces, const Piece &piece, int first_row) const {
        const HeadArray gates = {queries.first + attention.head_size, queries.token_stride,
                                 queries.head_stride};
        if (attention.gated && piece.end > 0) // padding gives zeros, whatever its gates hold
            softmax.gate(attention.head_size,
                         [&](int row) { return pieces.head_of(piece, first_row + row, gates); });
        softmax.write(attention.head_size,
                      [&](int row) { return pieces.head_of(piece, first_row + row, out); });
    }
};

// attention_prefill.cu. For staged spans with shared keys.
void attend_expanded(CudaDevice *device, const Prefill &job);

// attention_prefill_hopper.cu. It takes the staged spans if there is a staging, and else all.
constexpr int HOPPER_ROWS = 128;
void attend_on_hopper(CudaDevice *device, const Prefill &job);
