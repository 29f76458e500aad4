/* A client of the key-value store in torchrun's agent, which holds rank 0's id under one key. The
 * protocol is that of PyTorch's TCPStore.cpp. Calls that fail leave the reason in errno.
 *
 * The key outlives restarts, so the id may be stale. That is harmless: its secret is used once, and
 * a rank joins only a rank 0 that answers its fresh nonce with that secret. */
#ifndef GRADSYNC_BOOTSTRAP_TORCH_STORE_H
#define GRADSYNC_BOOTSTRAP_TORCH_STORE_H

#include "bootstrap/id.h"

bool gs_torch_store_greet(int socket, double deadline);
/* Returns once the store has confirmed that the key exists. */
bool gs_torch_store_write(int socket, const gs_id *id, double deadline);
/* Fails with ENOENT if the store has no id yet. */
bool gs_torch_store_read(int socket, gs_id *id, double deadline);

#endif
