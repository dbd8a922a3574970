/* A stand-in for nvidia-smi, for the tools in the benchmark that read its output.
 * It knows -L, --query-gpu, --query-compute-apps, -i, and --format=csv[,noheader][,nounits]. */
#include "nvidia_machine.h"

static bool with_units = true;

static void print_figure(unsigned value, const char *unit) {
    printf("%u%s", value, with_units ? unit : "");
}

static void print_field(const char *field, const Device *card, Holder process) {
#define IS(name) (strcmp(field, name) == 0)
    if (IS("index")) print_figure(card->index, "");
    else if (IS("count")) print_figure(machine.card_count, "");
    else if (IS("uuid") || IS("gpu_uuid")) fputs(card->uuid, stdout);
    else if (IS("name")) fputs(card->name, stdout);
    else if (IS("pid")) print_figure(process.pid, "");
    else if (IS("memory.total")) print_figure(card->total, " MiB");
    else if (IS("used_memory")) print_figure(process.bytes / MIB, " MiB");
    else if (IS("memory.used")) print_figure(used_bytes(card) / MIB, " MiB");
    else if (IS("memory.free")) print_figure(card->total - used_bytes(card) / MIB, " MiB");
    else if (IS("utilization.gpu")) print_figure(card->utilization, " %");
    else fputs("[N/A]", stdout);
}

static void print_row(const char *query, const Device *card, Holder process) {
    char *fields = strdup(query);
    for (char *field = strtok(fields, ", "); field; field = strtok(NULL, ", ")) {
        if (field != fields) fputs(", ", stdout);
        print_field(field, card, process);
    }
    putchar('\n');
    free(fields);
}

static void print_processes(const char *query, const Device *card) {
    Holders holders = processes_on(card);
    for (unsigned i = 0; i < holders.count; i++) print_row(query, card, holders.at[i]);
}

/* The value of "--name=value" or "--name value", or NULL. */
static const char *option(char **words, const char *name) {
    for (; *words; words++) {
        if (strncmp(*words, name, strlen(name)) != 0) continue;
        const char *rest = *words + strlen(name);
        if (*rest == '=' || !*rest) return *rest ? rest + 1 : words[1];
    }
    return NULL;
}

int main(int count, char **words) {
    const char *gpus = option(words, "--query-gpu"), *apps = option(words, "--query-compute-apps");
    const char *format = option(words, "--format"), *only = option(words, "-i");
    if (!read_machine() || machine.nvml_error) {
        puts("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.");
        return 9;
    }
    if (machine.nvml_ms) usleep(1000 * machine.nvml_ms);
    with_units = format && !strstr(format, "nounits");
    if (format && !strstr(format, "noheader")) puts(gpus ? gpus : apps);
    int status = 0;
    EACH_DEVICE(card) {
        if (card->card || (only && strtoul(only, NULL, 10) != card->index)) continue;
        if (card->lost) {
            printf("Unable to determine the device handle for GPU%u: Unknown Error\n", card->index);
            status = 15;
        } else if (gpus) print_row(gpus, card, (Holder){0});
        else if (apps) print_processes(apps, card);
        else printf("GPU %u: %s (UUID: %s)\n", card->index, card->name, card->uuid);
    }
    return status;
}
