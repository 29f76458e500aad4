/* Captured graphs and their launches [CUDA Runtime API, Graph Management]. */
#include "cudart/graph.h"

#include <stdlib.h>

struct CUgraph_st {
    sim_graph *graph;
};

struct CUgraphExec_st {
    sim_graph *graph;
    sim_command *last_launch;
    bool uses_node_priority;
};

void sim_graph_release(sim_graph *graph) {
    if (--graph->references > 0)
        return;
    for (size_t i = 0; i < graph->nodes.count; i++) {
        sim_work_release(graph->nodes.items[i].work);
        sim_event_release(graph->nodes.items[i].records);
        sim_event_release(graph->nodes.items[i].awaits);
    }
    free(graph->nodes.items);
    free(graph->streams.items);
    free(graph);
}

cudaGraph_t sim_graph_publish(sim_graph *graph) {
    cudaGraph_t handle = sim_allocate(sizeof *handle);
    handle->graph = graph;
    sim_handle_add(SIM_GRAPH, handle);
    return handle;
}

static cudaError_t destroy_graph(cudaGraph_t handle) {
    if (!handle)
        return cudaErrorInvalidValue;
    sim_handle_remove(SIM_GRAPH, handle);
    sim_graph_release(handle->graph);
    free(handle);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    return SIM_CALL_WITH(SIM_RELEASE, destroy_graph(graph));
}

static cudaError_t count_nodes(cudaGraph_t handle, const cudaGraphNode_t *nodes, size_t *count) {
    if (!handle || !count)
        return cudaErrorInvalidValue;
    if (nodes)
        sim_violation("cudaGraphGetNodes: only the number of nodes is simulated");
    sim_handle_check(SIM_GRAPH, handle);
    *count = 0;
    for (size_t i = 0; i < handle->graph->nodes.count; i++) {
        const sim_node *node = &handle->graph->nodes.items[i];
        *count += node->work || node->records || node->awaits;
    }
    return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *numNodes) {
    return SIM_CALL(count_nodes(graph, nodes, numNodes));
}

static cudaError_t instantiate(cudaGraphExec_t *result, cudaGraph_t handle,
                               unsigned long long flags) {
    if (!result || !handle)
        return cudaErrorInvalidValue;
    /* No graph here has allocation nodes, so there is nothing to free on a launch. */
    unsigned long long known =
        cudaGraphInstantiateFlagUseNodePriority | cudaGraphInstantiateFlagAutoFreeOnLaunch;
    if (flags & ~known)
        sim_violation("%s: flags %#llx are not simulated", sim_call_name(), flags);
    sim_handle_check(SIM_GRAPH, handle);
    cudaGraphExec_t exec = sim_allocate(sizeof *exec);
    exec->graph = handle->graph;
    exec->graph->references++;
    exec->uses_node_priority = flags & cudaGraphInstantiateFlagUseNodePriority;
    sim_handle_add(SIM_GRAPH_EXEC, exec);
    sim_counts.allocations++;
    *result = exec;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                 unsigned long long flags) {
    return SIM_CALL(instantiate(pGraphExec, graph, flags));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *pGraphExec, cudaGraph_t graph,
                                          unsigned long long flags) {
    return SIM_CALL(instantiate(pGraphExec, graph, flags));
}

static cudaError_t destroy_exec(cudaGraphExec_t exec) {
    if (!exec)
        return cudaErrorInvalidValue;
    sim_handle_remove(SIM_GRAPH_EXEC, exec);
    sim_graph_release(exec->graph);
    sim_command_release(exec->last_launch);
    free(exec);
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graphExec) {
    return SIM_CALL_WITH(SIM_RELEASE, destroy_exec(graphExec));
}

static sim_command *submit_node(const sim_node *node, int priority, sim_command *const *earlier) {
    if ((node->records && node->records->destroyed) || (node->awaits && node->awaits->destroyed))
        sim_violation("cudaGraphLaunch: the graph has a node for an event that was destroyed");
    sim_command *command = sim_command_create(node->work, node->device);
    sim_command_follow(command, earlier[node->after[0]]);
    sim_command_follow(command, earlier[node->after[1]]);
    if (node->awaits)
        sim_command_follow(command, node->awaits->command);
    command->priority = priority;
    command->blocks_queue = node->work || node->awaits;
    sim_command_enqueue(command);
    if (node->records) {
        sim_command_assign(&node->records->command, command);
        node->records->capture_id = 0;
    }
    return command;
}

/* A launch follows the stream, and the same executable's last launch [cudaGraphLaunch]. */
static void submit_graph(cudaGraphExec_t exec, sim_stream *stream) {
    const sim_graph *graph = exec->graph;
    SIM_LIST(sim_command *) commands = {0};
    SIM_APPEND(commands, sim_stream_next(stream, NULL));
    sim_command_follow(commands.items[0], exec->last_launch);
    sim_command_submit(commands.items[0]);
    for (size_t i = 1; i < graph->nodes.count; i++) {
        const sim_node *node = &graph->nodes.items[i];
        int priority = exec->uses_node_priority ? node->priority : stream->priority;
        sim_command *command = submit_node(node, priority, commands.items);
        SIM_APPEND(commands, command);
    }
    sim_command *end = sim_command_create(NULL, stream->device);
    sim_command_follow(end, commands.items[graph->last]);
    sim_stream_append(stream, end);
    sim_command_assign(&exec->last_launch, stream->tail);
    for (size_t i = 0; i < commands.count; i++)
        sim_command_release(commands.items[i]);
    free(commands.items);
}

static cudaError_t launch(cudaGraphExec_t exec, cudaStream_t handle) {
    sim_stream *stream;
    cudaError_t error = sim_stream_use(handle, sim_current_device(), &stream);
    if (error != cudaSuccess || !exec)
        return error != cudaSuccess ? error : cudaErrorInvalidValue;
    if (stream->capture)
        return sim_capture_fail(stream->capture, cudaErrorStreamCaptureUnsupported);
    sim_stream_make_room(stream);
    sim_handle_check(SIM_GRAPH_EXEC, exec);
    submit_graph(exec, stream);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graphExec, cudaStream_t stream) {
    return SIM_CALL(launch(graphExec, stream));
}
